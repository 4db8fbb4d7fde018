"""Sandboxed Jinja over a row's columns. A cell is only ever a value, and a null is never printed."""

import json
from collections.abc import Collection
from pathlib import Path
from typing import Any, NoReturn

import jinja2
import pyarrow as pa
from jinja2 import meta, nodes
from jinja2.sandbox import ImmutableSandboxedEnvironment

from omni_batch.errors import JobError, RowError, suggest
from omni_batch.prompts.values import Column, Row

_ROW = "row"  # row["a name with spaces"] reaches columns that are not identifiers


class _Null(jinja2.StrictUndefined):
    """A null or a missing field: false in a condition and replaced by `default`, but an error as text."""

    def __bool__(self) -> bool:  # type: ignore[override]
        return False

    def __eq__(self, other: object) -> bool:  # type: ignore[override]
        return other is None or isinstance(other, _Null)

    def __ne__(self, other: object) -> bool:  # type: ignore[override]
        return not self == other

    def __repr__(self) -> NoReturn:
        self._fail_with_undefined_error()


class _Sandbox(ImmutableSandboxedEnvironment):
    def __init__(self, columns: Collection[str]) -> None:
        super().__init__(undefined=_Null, keep_trailing_newline=True, finalize=_printable)
        self.globals = {name: value for name, value in self.globals.items() if name not in columns}
        self.tests["none"] = lambda value: value is None or isinstance(value, _Null)
        self.filters["tojson"] = _to_json

    def getattr(self, obj: Any, attribute: str) -> Any:
        """A struct's field called `items` or `values` goes before the method of that name."""
        if isinstance(obj, dict) and attribute in obj:
            return obj[attribute]
        return super().getattr(obj, attribute)


def _printable(value: Any) -> Any:
    if value is None:
        raise ValueError("it would print a null")
    return value.decode() if isinstance(value, bytes) else value


def _to_json(value: Any, indent: int | None = None) -> str:
    """Jinja's own filter sorts keys, and escapes for HTML."""
    return json.dumps(
        value, indent=indent, ensure_ascii=False, default=lambda v: None if isinstance(v, _Null) else str(v)
    )


def _with_nulls_marked(value: Any, name: str) -> Any:
    if isinstance(value, str):
        return value
    if isinstance(value, list):
        return [_with_nulls_marked(inner, name) for inner in value]
    if isinstance(value, dict):
        return {key: _with_nulls_marked(inner, name) for key, inner in value.items()}
    return _Null(hint=f"column {name!r} holds a null") if value is None else value


def require_column(schema: pa.Schema, name: str, key: str) -> None:
    if name not in schema.names:
        raise JobError(
            f"{key} names the column {name!r}, and the source has {', '.join(schema.names) or 'none'}."
            + suggest(name, schema.names)
        )
    if schema.names.count(name) > 1:
        raise JobError(f"{key} names the column {name!r}, and the source has several of that name.")


def read_template(path: str, key: str) -> str:
    """The file's text, less the newline that editors end it with."""
    try:
        return Path(path).expanduser().read_text(encoding="utf-8-sig").removesuffix("\n")
    except (OSError, UnicodeDecodeError) as error:
        raise JobError(f"{key}: cannot read {path}: {getattr(error, 'strerror', error)}.") from None


class Template:
    def __init__(self, source: str, key: str, schema: pa.Schema) -> None:
        sandbox = _Sandbox(schema.names)
        try:
            tree = sandbox.parse(source)
            names = meta.find_undeclared_variables(tree)
            self._template = sandbox.from_string(source)
        except jinja2.TemplateSyntaxError as error:
            raise JobError(f"{key}, line {error.lineno}: {error.message}") from None
        if any(tree.find_all((nodes.Include, nodes.Import, nodes.FromImport, nodes.Extends))):
            raise JobError(f"{key}: a template cannot include, import or extend another.")
        self._has_row = _ROW in names and _ROW not in schema.names
        if self._has_row:
            names = names - {_ROW} | _keys_of_row(tree, key)
        for name in sorted(names):
            require_column(schema, name, key)
        self._key = key
        self._template.globals = dict(self._template.globals)  # each render copies it, slowly as a ChainMap
        self.columns = [Column(schema, name) for name in sorted(names)]

    def __call__(self, row: Row) -> str:
        values = {column.name: _with_nulls_marked(column(row), column.name) for column in self.columns}
        try:
            return self._template.render({**values, _ROW: values} if self._has_row else values)
        except Exception as error:  # a template's expressions can raise anything
            raise RowError("template", f"{self._key}: {error or type(error).__name__}") from None


def _keys_of_row(tree: nodes.Template, key: str) -> set[str]:
    keys = [
        item.arg.value
        for item in tree.find_all(nodes.Getitem)
        if isinstance(item.node, nodes.Name) and item.node.name == _ROW and isinstance(item.arg, nodes.Const)
    ]
    if len(keys) != sum(name.name == _ROW for name in tree.find_all(nodes.Name)):
        raise JobError(f'{key}: use `row` with a column\'s name in quotes, as in row["my column"].')
    return set(map(str, keys))

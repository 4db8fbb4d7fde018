"""Sandboxed Jinja over a row's columns. A cell is only ever a value, and a null is never printed."""

import io
import json
import re
from collections.abc import Callable, Collection, Iterable, Sequence
from pathlib import Path
from typing import Any, NoReturn

import jinja2
import pyarrow as pa
from jinja2 import meta, nodes
from jinja2.compiler import CodeGenerator
from jinja2.sandbox import ImmutableSandboxedEnvironment

from omni_batch.arrow.types import nested_types
from omni_batch.errors import JobError, RowError, suggest
from omni_batch.prompts.values import Column, Row

_ROW = "row"  # row["a name with spaces"] reaches columns that are not identifiers
_HOLDS_A_NULL = "holds a null"
_MAX_POWER_BITS = 1 << 20
_NO_OPERATIONS = (nodes.Name, nodes.Literal, nodes.Slice, nodes.And, nodes.Or)
# A field of Python's str.format, and not the argument in LaTeX's \boxed{answer}.
_FORMAT_FIELD = re.compile(r"(\\[A-Za-z]{2,})?\{\s*([^{}]+?)\s*\}")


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
    intercepted_binops = frozenset(["**"])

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

    def call_binop(self, context: Any, operator: str, left: Any, right: Any) -> Any:
        """Nothing can interrupt Python while it works out a power."""
        if (
            isinstance(left, int)
            and isinstance(right, int)
            and (left.bit_length() - 1) * right > _MAX_POWER_BITS
        ):
            raise OverflowError("the result of ** is too large")
        return super().call_binop(context, operator, left, right)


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
    return _Null(hint=f"column {name!r} {_HOLDS_A_NULL}") if value is None else value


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
    except (OSError, ValueError, RuntimeError) as error:
        raise JobError(f"{key}: cannot read {path}: {getattr(error, 'strerror', error)}.") from None


class Template:
    def __init__(self, source: str, key: str, schema: pa.Schema, max_chars: int) -> None:
        sandbox = _Sandbox(schema.names)
        try:
            tree = sandbox.parse(source)
            names = meta.find_undeclared_variables(tree)
            self._template = sandbox.from_string(source)
        except jinja2.TemplateSyntaxError as error:
            raise JobError(f"{key}, line {error.lineno}: {error.message}") from None
        except (RecursionError, SyntaxError, ValueError) as error:
            raise JobError(f"{key}: the template is past a limit of Python's compiler: {error}.") from None
        if any(tree.find_all((nodes.Include, nodes.Import, nodes.FromImport, nodes.Extends))):
            raise JobError(f"{key}: a template cannot include, import or extend another.")
        self._has_row = _ROW in names and _ROW not in schema.names
        if self._has_row:
            names = names - {_ROW} | _keys_of_row(tree, key)
        for name in sorted(names):
            require_column(schema, name, key)
        self.key, self.source, self._max_chars = key, source, max_chars
        self._has_loop = tree.find(nodes.For) is not None
        self._template.globals = dict(self._template.globals)  # each render copies it, slowly as a ChainMap
        self.columns = [Column(schema, name) for name in sorted(names)]

    def __call__(self, row: Row) -> str:
        values = self._values(row)
        try:
            if self._has_loop:
                return _joined(self._template.generate(values), self._max_chars)
            return self._template.render(values)
        except Exception as error:  # a template's expressions can raise anything
            raise RowError("template", f"{self.key}: {str(error) or type(error).__name__}") from None

    def _values(self, row: Row) -> dict[str, Any]:
        values = {column.name: _with_nulls_marked(column(row), column.name) for column in self.columns}
        return {**values, _ROW: values} if self._has_row else values


class _GuardedOperations(CodeGenerator):
    """Compiles each operation to a call of `_ExpressionSandbox.or_null`."""

    def visit(self, node: nodes.Node, *args: Any, **kwargs: Any) -> None:
        is_guarded = isinstance(node, nodes.Expr) and not isinstance(node, _NO_OPERATIONS)
        if is_guarded:
            self.write("environment.or_null(lambda: ")
        super().visit(node, *args, **kwargs)
        if is_guarded:
            self.write(")")


class _ExpressionSandbox(_Sandbox):
    code_generator_class = _GuardedOperations
    types: Sequence[pa.DataType] = ()  # of the expression's columns, and of all that is nested in them

    def or_null(self, operation: Callable[[], Any]) -> Any:
        try:
            return operation()
        except jinja2.UndefinedError as error:
            if self._is_about_a_null(str(error)):
                return _Null(hint=f"the result {_HOLDS_A_NULL}")
            raise

    def _is_about_a_null(self, message: str) -> bool:
        """Arrow pads a struct with nulls, which reading leaves out, so a missing field is a null too."""
        fields = (name for kind in self.types if pa.types.is_struct(kind) for name in kind.names)
        return (
            _HOLDS_A_NULL in message
            or any(isinstance(kind, pa.JsonType) for kind in self.types)
            or any(repr(name) in message for name in fields)
        )


class Expression:
    """What may stand between `{{` and `}}`. An operation on a null gives a null, which is false."""

    def __init__(self, source: str, key: str, schema: pa.Schema) -> None:
        self._sandbox = _ExpressionSandbox(schema.names)
        try:
            self._evaluate = self._sandbox.compile_expression(source, undefined_to_none=False)
        except jinja2.TemplateSyntaxError as error:
            raise JobError(
                f"{key}: {error.message}. Write an expression such as `score > 3`, with no braces."
            ) from None
        except (RecursionError, SyntaxError, MemoryError) as error:
            raise JobError(f"{key}: the expression is past a limit of Python's compiler: {error}.") from None
        self._template = Template(f"{{{{ {source} }}}}", key, schema, 0)
        self.key, self.columns = key, self._template.columns
        self._sandbox.types = [
            kind for column in self.columns for kind in nested_types(schema.field(column.name).type)
        ]

    def __call__(self, row: Row) -> Any:
        values = self._template._values(row)
        try:
            value = self._evaluate(values)
            if not isinstance(value, _Null):
                return value
            self._sandbox.or_null(value._fail_with_undefined_error)  # raises for a misspelled field
            return None
        except Exception as error:  # an expression can raise anything
            raise RowError("template", f"{self.key}: {str(error) or type(error).__name__}") from None


def refuse_single_braces(templates: Sequence[Template], columns: Collection[str]) -> None:
    """Where no template has any Jinja in it, `{question}` is meant for the column, and would stay text."""
    if any(re.search(r"\{[{%]", template.source) for template in templates):
        return
    for template in templates:
        for command, field in _FORMAT_FIELD.findall(template.source):
            name = field if field in columns else re.split(r"[.\[!]", field)[0]
            if name in columns and not command:
                meant = field.partition("!")[0] if name.isidentifier() else f'{_ROW}["{name}"]'
                raise JobError(
                    f"{template.key}: {{{field}}} is plain text, the same in every row. Write "
                    f"{{{{ {meant} }}}} for the column, or {{% raw %}}{{{field}}}{{% endraw %}} for the text."
                )


def _joined(pieces: Iterable[str], max_chars: int) -> str:
    """A loop that does not end would fill the memory long before its time is up."""
    text, size = io.StringIO(), 0
    for piece in pieces:
        if (size := size + text.write(piece)) > max_chars:
            raise OverflowError(f"its text is longer than limits.max_row_bytes ({max_chars})")
    return text.getvalue()


def _keys_of_row(tree: nodes.Template, key: str) -> set[str]:
    keys = [
        item.arg.value
        for item in tree.find_all(nodes.Getitem)
        if isinstance(item.node, nodes.Name) and item.node.name == _ROW and isinstance(item.arg, nodes.Const)
    ]
    if len(keys) != sum(name.name == _ROW for name in tree.find_all(nodes.Name)):
        raise JobError(f'{key}: use `row` with a column\'s name in quotes, as in row["my column"].')
    return set(map(str, keys))

"""Arrow columns to plain Python values and back. JSON cells are parsed, and serialised again."""

import json
import reprlib
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from omni_batch.arrow.encoding import to_json_value

_MISFITS = (
    pa.ArrowException,
    ValueError,
    TypeError,
    OverflowError,
    AttributeError,
    LookupError,
    RecursionError,
)
_dumps = partial(json.dumps, ensure_ascii=False, default=to_json_value)


def to_python(column: pa.Array | pa.ChunkedArray) -> list[Any]:
    """A cell that Python cannot hold, such as a date past the year 9999, becomes None."""
    return to_python_with_errors(column)[0]


def to_rows(table: pa.Table) -> list[dict[str, Any]]:
    names, rows = table.column_names, zip(*map(to_python, table.columns), strict=True)
    return [dict(zip(names, row, strict=True)) for row in rows]


def to_python_with_errors(column: pa.Array | pa.ChunkedArray) -> tuple[list[Any], dict[int, str]]:
    """The values, and an error message by position for each that could not be converted."""
    try:
        return _at_json(column.to_pylist(), column.type, _loads), {}
    except _MISFITS as error:
        if len(column) == 1:
            return [None], {0: f"Python cannot hold this {column.type}: {error}"}
    half = len(column) // 2
    (left, errors), (right, later) = (
        to_python_with_errors(column[:half]),
        to_python_with_errors(column[half:]),
    )
    return left + right, errors | {half + place: why for place, why in later.items()}


def to_arrow(
    values: Sequence[Any], kind: pa.DataType, misfits: tuple[type[Exception], ...] = _MISFITS
) -> tuple[pa.Array, dict[int, str]]:
    """A value that does not fit the type becomes null, and its position comes back with the reason."""
    try:
        array = pa.array(_at_json(list(values), kind, _dumps), _storage(kind))
        return array if array.type == kind else array.cast(kind), {}  # a cast breaks a list of nulls
    except misfits as error:
        if len(values) == 1:
            return pa.nulls(1, kind), {0: f"{reprlib.repr(values[0])} is not of type {kind}: {error}"}
    half = len(values) // 2
    (left, errors), (right, later) = (
        to_arrow(some, kind, misfits) for some in (values[:half], values[half:])
    )
    return pa.concat_arrays([left, right]), errors | {half + place: why for place, why in later.items()}


def would_change(value: Any, kind: pa.DataType) -> bool:
    """Whether pyarrow would make it fit by cutting off a fraction, splitting up text or dropping a key."""
    if pa.types.is_integer(kind):
        return isinstance(value, float | np.floating) and not float(value).is_integer()
    if isinstance(kind, pa.StructType) and isinstance(value, dict):
        return any(
            key not in kind.names or would_change(inner, kind[key].type) for key, inner in value.items()
        )
    if isinstance(kind, pa.ListType | pa.LargeListType | pa.FixedSizeListType):
        may_change = isinstance(value, list | tuple) and not pa.types.is_floating(kind.value_type)
        return isinstance(value, str) or (may_change and any(would_change(v, kind.value_type) for v in value))
    return False


def _loads(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError:  # Arrow does not check its JSON type
        return text


def _at_json(values: list[Any], kind: pa.DataType, convert: Callable[[Any], Any]) -> list[Any]:
    """The values, with `convert` applied wherever the type says JSON."""

    def visit(value: Any, kind: pa.DataType) -> Any:
        if value is None:
            return value
        if isinstance(kind, pa.JsonType):
            return convert(value)
        if isinstance(kind, pa.StructType):
            return {field.name: visit(value.get(field.name), field.type) for field in kind}
        if isinstance(kind, pa.ListType | pa.LargeListType):
            return [visit(item, kind.value_type) for item in value]
        return value

    return values if _storage(kind) == kind else [visit(value, kind) for value in values]


def _storage(kind: pa.DataType) -> pa.DataType:
    """pyarrow cannot build an extension type inside a list or a struct, but can cast to one."""
    if isinstance(kind, pa.BaseExtensionType):
        return kind.storage_type
    if isinstance(kind, pa.StructType):
        return pa.struct([field.with_type(_storage(field.type)) for field in kind])
    if isinstance(kind, pa.ListType | pa.LargeListType):
        make = pa.list_ if isinstance(kind, pa.ListType) else pa.large_list
        return make(kind.value_field.with_type(_storage(kind.value_type)))
    return kind

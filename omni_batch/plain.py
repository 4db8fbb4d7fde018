"""Arrow columns to plain Python values and back, with JSON parsed on the way out and spelt on the way in."""

import json
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import pyarrow as pa

from omni_batch.sources.payloads import spell

_MISFITS = (pa.ArrowException, ValueError, TypeError, OverflowError, AttributeError)
_dumps = partial(json.dumps, ensure_ascii=False, default=spell)


def to_python(column: pa.Array | pa.ChunkedArray) -> list[Any]:
    return _at_json(column.to_pylist(), column.type, _loads)


def to_arrow(values: Sequence[Any], kind: pa.DataType) -> tuple[pa.Array, dict[int, str]]:
    """A value that does not fit the type becomes null, and its position comes back with the reason."""
    try:
        array = pa.array(_at_json(list(values), kind, _dumps), _storage(kind))
        return array.cast(kind), {}
    except _MISFITS as error:
        if len(values) == 1:
            return pa.nulls(1, kind), {0: f"{values[0]!r:.80} is not of type {kind}: {error}"}
    half = len(values) // 2
    (left, errors), (right, later) = to_arrow(values[:half], kind), to_arrow(values[half:], kind)
    return pa.concat_arrays([left, right]), errors | {half + place: why for place, why in later.items()}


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

"""Arrow types for loosely typed values, such as JSON's, chosen so that no value is lost."""

import json
from collections.abc import Iterable, Sequence
from functools import reduce
from itertools import chain
from typing import Any

import pyarrow as pa

from omni_batch.arrow.python import to_arrow
from omni_batch.sources.reader import Batch, blank
from omni_batch.sources.storage import is_utf8

JSON = pa.json_()
STRINGS = pa.list_(pa.string())
SCALARS = {bool: pa.bool_(), int: pa.int64(), float: pa.float64(), str: pa.string(), bytes: pa.binary()}
NUMBERS = (pa.int64(), pa.float64())
WRITABLE_AS_TEXT = (*NUMBERS, pa.bool_(), pa.string())
MAX_DEPTH = 16  # Arrow's formats refuse types nested much deeper
# Not the TypeError of a Python object that JSON cannot hold, which is the job's fault and no one row's.
_BAD_VALUES = (pa.ArrowInvalid, pa.ArrowTypeError, UnicodeError, OverflowError, RecursionError)

Record = dict[str, Any] | str  # a row, or the reason why it is unreadable


def infer_schema(records: Sequence[Record], known: pa.Schema | None = None) -> pa.Schema:
    """The schema that holds these records and all that `known` holds."""
    types = {field.name: field.type for field in known or ()}
    rows = [record for record in records if isinstance(record, dict)]
    for name in dict.fromkeys(chain.from_iterable(rows)):
        found = _infer([row.get(name) for row in rows], depth=0)
        types[name] = merge_types(types.get(name, pa.null()), found)
    return pa.schema(types)


def merge_types(first: pa.DataType, second: pa.DataType, nested: bool = False) -> pa.DataType:
    """The type that holds both. A conflict anywhere inside a value makes the whole column JSON."""
    if first == second or pa.types.is_null(second):
        return first
    if pa.types.is_null(first):
        return second
    if first in NUMBERS and second in NUMBERS:
        return pa.float64()
    if pa.types.is_list(first) and pa.types.is_list(second):
        return _list_of(merge_types(first.value_type, second.value_type, nested=True))
    if pa.types.is_struct(first) and pa.types.is_struct(second):
        # Padding with null keys would change the meaning of a JSON schema or a tool's arguments.
        if set(first.names) != set(second.names):
            return JSON
        return _struct_of({f.name: merge_types(f.type, second[f.name].type, nested=True) for f in first})
    if nested:
        return JSON
    if first in WRITABLE_AS_TEXT and second in WRITABLE_AS_TEXT:
        return pa.string()
    if all(kind in (*WRITABLE_AS_TEXT, STRINGS, pa.list_(pa.null())) for kind in (first, second)):
        return STRINGS
    return JSON


def to_batch(records: Sequence[Record], schema: pa.Schema) -> Batch:
    errors = {position: record for position, record in enumerate(records) if isinstance(record, str)}
    if not schema.names:
        return Batch(blank(len(records)), errors)
    rows = [record if isinstance(record, dict) else {} for record in records]
    columns = []
    for field in schema:
        values = _widened([row.get(field.name) for row in rows], field.type)
        column, misfits = to_arrow(values, field.type, _BAD_VALUES)
        if misfits:  # the whole row is then null
            causes = {place: f"a value cannot be stored: {cause}" for place, cause in misfits.items()}
            return to_batch([causes.get(place, record) for place, record in enumerate(records)], schema)
        columns.append(column)
    return Batch(pa.Table.from_arrays(columns, schema=schema), errors)


def _infer(values: list[Any], depth: int) -> pa.DataType:
    """Works a column at a time, so that Python's loops run in C."""
    kinds = dict.fromkeys(map(type, values))
    types = (
        _type_of(
            kind, values if len(kinds) == 1 else [value for value in values if type(value) is kind], depth
        )
        for kind in kinds
        if kind is not type(None)
    )
    return reduce(lambda first, second: merge_types(first, second, depth > 0), types, pa.null())


def _type_of(kind: type, values: list[Any], depth: int) -> pa.DataType:
    if kind is int and not -(2**63) <= min(values) <= max(values) < 2**63:
        return JSON
    if kind in SCALARS:
        return SCALARS[kind]
    if depth == MAX_DEPTH:
        return JSON
    if issubclass(kind, list | tuple):
        return _list_of(_infer(list(chain.from_iterable(values)), depth + 1))
    if issubclass(kind, dict):
        keys = values[0].keys()
        if any(value.keys() != keys for value in values) or not all(map(_is_name, keys)):
            return JSON
        return _struct_of({key: _infer([value[key] for value in values], depth + 1) for key in keys})
    if kind.__module__ in ("datetime", "decimal"):
        return pa.array(values).type
    return JSON


def _is_name(key: Any) -> bool:
    return isinstance(key, str) and is_utf8(key)


def _list_of(item: pa.DataType) -> pa.DataType:
    return JSON if item == JSON else pa.list_(item)


def _struct_of(fields: dict[str, pa.DataType]) -> pa.DataType:
    return JSON if not fields or JSON in fields.values() else pa.struct(fields)  # Parquet has no empty struct


def _widened(values: list[Any], kind: pa.DataType) -> list[Any]:
    """As `merge_types` widened their types."""
    if kind == STRINGS:
        return [v if v is None or isinstance(v, list | tuple) else _as_strings([v]) for v in values]
    return _as_strings(values) if kind == pa.string() else values


def _as_strings(values: Iterable[Any]) -> list[str | None]:
    return [value if value is None or isinstance(value, str) else json.dumps(value) for value in values]

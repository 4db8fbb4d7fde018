"""Arrow cells as plain values: JSON parsed, tensors as `Tensor`, and Arrow's null padding of structs gone."""

import functools
import json
from collections.abc import Callable
from typing import Any

import pyarrow as pa

from omni_batch.arrow import tensors
from omni_batch.arrow.types import nested_types
from omni_batch.errors import RowError

Reader = Callable[[pa.Scalar], Any]


def parse_json(value: Any, what: str) -> Any:
    """Text is parsed, and any other value comes back as it is."""
    if not isinstance(value, str | bytes):
        return value
    try:
        return json.loads(value, object_hook=tensors.from_json)
    except ValueError as error:
        raise RowError("read", f"{what} is not valid JSON: {error}.") from None


def expect(value: Any, kind: type, what: str) -> Any:
    """`value` if it is null or of that kind. A list or a dict may be given as JSON text."""
    if kind in (list, dict):
        value = parse_json(value or None, what) if isinstance(value, str) else value
    if value is not None and not isinstance(value, kind):
        raise RowError("read", f"{what} should be of type {kind.__name__}; found {type(value).__name__}.")
    return value


def without_nulls(fields: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in fields.items() if value is not None}


def reader(kind: pa.DataType, arrays: bool | frozenset[str] = False) -> Reader:
    """How to read cells of this type.

    With `arrays`, lists of numbers become tensors too; a set of names asks that for those fields only.
    """
    if tensors.is_tensor_type(kind) or (arrays is True and tensors.is_number_list(kind)):
        return tensors.from_arrow
    if not any(_needs_own_reader(inner, bool(arrays)) for inner in nested_types(kind)):
        return _unpadded if any(map(pa.types.is_struct, nested_types(kind))) else _as_it_is
    return functools.partial(_unless_null, _reader_of_parts(kind, arrays))


def _needs_own_reader(kind: pa.DataType, arrays: bool) -> bool:
    is_array = arrays and tensors.is_number_list(kind)
    return is_array or isinstance(kind, pa.JsonType | pa.MapType) or tensors.is_tensor_type(kind)


def _reader_of_parts(kind: pa.DataType, arrays: bool | frozenset[str]) -> Reader:
    if isinstance(kind, pa.JsonType):
        return lambda cell: parse_json(cell.value.as_py(), "the cell")
    if isinstance(kind, pa.BaseExtensionType):
        read = reader(kind.storage_type, arrays)
        return lambda cell: read(cell.value)
    if isinstance(kind, pa.StructType):
        fields = {
            field.name: reader(field.type, arrays if isinstance(arrays, bool) else field.name in arrays)
            for field in kind
        }
        return lambda cell: without_nulls({name: read(cell[name]) for name, read in fields.items()})
    if isinstance(kind, pa.MapType):
        read = reader(kind.item_type, arrays)
        return lambda cell: {entry[0].as_py(): read(entry[1]) for entry in cell.values}
    read = reader(kind.value_type, arrays)
    return lambda cell: [read(item) for item in cell.values]


def _unless_null(read: Reader, cell: pa.Scalar) -> Any:
    return read(cell) if cell.is_valid else None


def _as_it_is(cell: pa.Scalar) -> Any:
    return cell.as_py()


def _unpadded(cell: pa.Scalar) -> Any:
    return unpad(cell.as_py())


def unpad(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: unpad(inner) for key, inner in value.items() if inner is not None}
    return [unpad(inner) for inner in value] if isinstance(value, list) else value


class Column:
    """One use of an input column. `parse` turns a cell's value into what that use needs."""

    def __init__(
        self,
        schema: pa.Schema,
        name: str,
        parse: Callable[[Any], Any] | None = None,
        arrays: bool | frozenset[str] = False,
    ) -> None:
        self.name = name
        self._read = reader(schema.field(name).type, arrays)
        self._parse = parse

    def __call__(self, row: Row) -> Any:
        return self.parsed(row, self._parse)

    def parsed(self, row: Row, parse: Callable[[Any], Any] | None) -> Any:
        columns, index = row
        try:
            value = self._read(columns[self.name][index])
            return parse(value) if parse else value
        except RowError as error:
            raise RowError(error.stage, f"column {self.name!r}: {error.message}") from None
        except Exception as error:  # cells come in more shapes than can be listed
            raise RowError("read", f"column {self.name!r}: {type(error).__name__}: {error}") from None


Row = tuple[dict[str, pa.ChunkedArray], int]

"""Data given from Python: an Arrow table, a `datasets` dataset or a list of dicts."""

import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from blake3 import blake3

from omni_batch.arrow.encoding import encode_image, encode_tensor, is_image, is_tensor
from omni_batch.errors import JobError
from omni_batch.sources.cells import MEDIA, TENSOR, media_feature
from omni_batch.sources.huggingface import choose
from omni_batch.sources.reader import BATCH_ROWS, Batch, Reader, Scan, slices
from omni_batch.sources.schemas import with_features
from omni_batch.sources.storage import is_utf8
from omni_batch.sources.values import infer_schema, to_batch

NAME = "<python>"


def reader_for(data: Any, split: str | None, limit: int | None) -> Reader:
    datasets = sys.modules.get("datasets")  # whoever holds a dataset has imported it
    if datasets and isinstance(data, datasets.DatasetDict):
        data = data[choose("split", split, data, "train")]
    elif split is not None:
        raise JobError("source.split: source.data has no splits.")
    if datasets and isinstance(data, datasets.Dataset):
        return DatasetReader(data)
    if isinstance(data, list | tuple):
        return TableReader(_convert(data if limit is None else data[: max(limit, 1)]))
    if hasattr(data, "__arrow_c_stream__") and hasattr(data, "__len__"):
        return TableReader(Batch(pa.table(data)))
    raise JobError(
        "source.data: expected an Arrow table, a `datasets` Dataset or a list of dicts, whose rows can be "
        f"counted and read again; found {type(data).__name__}."
    )


class TableReader(Reader):
    def __init__(self, content: Batch) -> None:
        self._content = content
        self.name = NAME
        self.num_bytes = content.table.nbytes
        digest = blake3(content.table.schema.serialize().to_pybytes())
        for piece in slices(content.table):
            for batch in _copy(piece).to_batches():
                digest.update(batch.serialize().to_pybytes())
                for column in batch.columns:
                    if pa.types.is_dictionary(column.type):  # a batch holds only the indices
                        digest.update(
                            pa.record_batch([column.dictionary_decode()], ["_"]).serialize().to_pybytes()
                        )
        self.fingerprint = digest.hexdigest(16)

    def begins_with(self, num_rows: int, fingerprint: str) -> bool:
        table = self._content.table
        return TableReader(Batch(table.slice(0, num_rows))).fingerprint == fingerprint

    def scan(self, limit: int | None) -> Scan:
        return Scan(self._content.table.num_rows, self._content.table.schema)

    def read(self, scan: Scan, start: int, schema: pa.Schema) -> Iterator[Batch]:
        for piece in slices(self._content.table.select(schema.names).slice(start)):
            errors = {at - start: cause for at, cause in self._content.errors.items() if at >= start}
            yield Batch(_copy(piece), errors)
            start += piece.num_rows


class DatasetReader(Reader):
    """Reads through the dataset, so that its `select`, `filter` and `shuffle` hold. Nothing is decoded."""

    def __init__(self, dataset: Any) -> None:
        if dataset.format["type"] == "custom":
            raise JobError("source.data: a transform from `with_transform` is not applied. Use `map`.")
        self._dataset = dataset
        self.name = NAME
        self.num_bytes = dataset.data.nbytes
        self.fingerprint = dataset._fingerprint

    def scan(self, limit: int | None) -> Scan:
        return Scan(len(self._dataset), self._dataset.features.arrow_schema)

    def read(self, scan: Scan, start: int, schema: pa.Schema) -> Iterator[Batch]:
        dataset = self._dataset.with_format("arrow")
        for first in range(start, len(dataset), BATCH_ROWS):
            for piece in slices(dataset[first : first + BATCH_ROWS].select(schema.names)):
                yield Batch(_copy(piece))


def _copy(piece: pa.Table) -> pa.Table:
    """A slice shares, and would pickle, the buffers of the whole table."""
    return pa.Table.from_batches([pa.concat_batches(piece.to_batches())]) if piece.num_columns else piece


def _convert(rows: Sequence[Any]) -> Batch:
    for index, row in enumerate(rows):
        if not isinstance(row, Mapping) or not all(isinstance(key, str) and is_utf8(key) for key in row):
            raise JobError(f"source.data: item {index} is not a dict of columns, but {row!r:.60}.")
    records = [{name: _plain(value) for name, value in row.items()} for row in rows]
    types: dict[str, pa.DataType] = {}
    features: dict[str, Any] = {}
    for name in dict.fromkeys(name for record in records for name in record):
        if packed := _pack([record.get(name) for record in records]):
            cells, types[name], feature = packed
            features |= {name: feature} if feature else {}
            for record, cell in zip(records, cells, strict=True):
                record[name] = cell
    try:
        schema = pa.schema({field.name: types.get(field.name, field.type) for field in infer_schema(records)})
        return to_batch(records, with_features(schema, features))
    except (TypeError, ValueError, OverflowError, pa.ArrowException) as error:
        raise JobError(f"source.data: {error}.") from None


def _plain(value: Any) -> Any:
    """NumPy's numbers as Python's, a path as text, and a vector of integers (token ids) as a list."""
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if is_tensor(value) and value.ndim == 1 and str(value.dtype).endswith(("int32", "int64")):
        return value.tolist()
    return value


def _pack(values: list[Any]) -> tuple[list[Any], pa.DataType, dict[str, Any] | None] | None:
    """The cells, type and feature of a column of tensors or images; None for any other column."""
    present = [value for value in values if value is not None]
    if present and all(map(is_tensor, present)):
        return [None if value is None else encode_tensor(value) for value in values], TENSOR, None
    items = [item for value in present for item in _as_list(value)]
    if not any(map(is_image, items)) or not all(
        is_image(i) or isinstance(i, str | bytes | None) for i in items
    ):
        return None
    if not any(isinstance(value, list | tuple) for value in present):
        return list(map(_image_cell, values)), MEDIA, media_feature("image")
    cells = [None if value is None else list(map(_image_cell, _as_list(value))) for value in values]
    return cells, pa.list_(MEDIA), {"_type": "List", "feature": media_feature("image")}


def _as_list(value: Any) -> Sequence[Any]:
    return value if isinstance(value, list | tuple) else [value]


def _image_cell(value: Any) -> dict[str, Any] | None:
    if value is None:
        return None
    if isinstance(value, str):
        return {"bytes": None, "path": value}
    return {"bytes": value if isinstance(value, bytes) else encode_image(value), "path": None}

"""A sample of the output: the leading rows of a few parts, spread over the job."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import BinaryIO

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from omni_batch.plan import Plan
from omni_batch.store.layout import DATA, PART_NAME, parse_span
from omni_batch.vectors import to_numpy

MAX_PARTS = 8
# For each set of columns, over all those parts.
MAX_BYTES = 48 << 20
MAX_POINTS = 600


@dataclass(frozen=True)
class Vectors:
    positions: np.ndarray  # in the sample's table
    values: np.ndarray  # [points, width]


class OutputSample:
    """`table` holds the rows read, with those of `columns` that the output has."""

    def __init__(self, plan: Plan, columns: Sequence[str]) -> None:
        self._plan = plan
        spans = {n: parse_span(n[5:]) for n in plan.folder.sizes(DATA) if PART_NAME.fullmatch(n)}
        names = [name for name, span in spans.items() if span]
        self._names = [names[n] for n in evenly(len(names), MAX_PARTS)]
        tables = [self._head(name, columns) for name in self._names]
        self._lengths = [len(table) for table in tables]
        self.table = pa.concat_tables(tables) if tables else pa.table({})
        self.first_part = spans[names[0]] if names else range(0)  # its input rows

    def vectors(self, column: str, also: Sequence[int]) -> Vectors:
        """One vector a row, averaged over positions and items, for evenly spaced rows and for `also`."""
        positions, values, start = [], [], 0
        for name, length in zip(self._names, self._lengths, strict=True):
            cells = self._head(name, [column]).slice(0, length)
            wanted = {*evenly(len(cells), MAX_POINTS // len(self._names))}
            wanted |= {each - start for each in also if 0 <= each - start < len(cells)}
            for place in sorted(wanted) if cells.num_columns else ():
                if (vector := _mean_vector(cells[column][place])) is not None:
                    positions.append(start + place)
                    values.append(vector)
            start += length
        return Vectors(np.array(positions, int), np.array(values))

    def _head(self, name: str, columns: Sequence[str]) -> pa.Table:
        batches = _parquet_batches if self._plan.job.output.format == "parquet" else _arrow_batches
        read = partial(batches, columns=columns)
        return self._plan.folder.load(
            f"{DATA}/{name}", lambda file: _up_to(read(file), MAX_BYTES // len(self._names))
        )


def evenly(total: int, most: int) -> list[int]:
    """At most `most` positions below `total`, the first and the last among them."""
    return list(np.linspace(0, total - 1, min(total, most)).round().astype(int).tolist())


def _up_to(batches: Iterator[pa.RecordBatch], max_bytes: int) -> pa.Table:
    taken, size = [], 0
    for batch in batches:
        taken.append(batch)
        if (size := size + batch.nbytes) >= max_bytes:
            break
    return pa.Table.from_batches(taken) if taken else pa.table({})


def _parquet_batches(file: BinaryIO, columns: Sequence[str]) -> Iterator[pa.RecordBatch]:
    parquet = pq.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
    present = [name for name in parquet.schema_arrow.names if name in columns]
    for group in range(parquet.num_row_groups):
        # Row groups are of one size in bytes, so a fixed share of one is small whatever its rows hold.
        rows = max(parquet.metadata.row_group(group).num_rows // 32, 1)
        yield from parquet.iter_batches(rows, [group], present, use_threads=False)


def _arrow_batches(file: BinaryIO, columns: Sequence[str]) -> Iterator[pa.RecordBatch]:
    fields = [n for n, name in enumerate(pa.ipc.open_file(file).schema.names) if name in columns]
    reader = pa.ipc.open_file(file, options=pa.ipc.IpcReadOptions(included_fields=fields, use_threads=False))
    for number in range(reader.num_record_batches if fields else 0):
        yield reader.get_batch(number)


def _mean_vector(cell: pa.Scalar) -> np.ndarray | None:
    if not cell.is_valid:
        return None
    values, width = cell.values, len(cell.values)
    while pa.types.is_nested(values.type):
        width = getattr(values.type, "list_size", 0)
        values = values.flatten()
    if not len(values):
        return None
    mean = to_numpy(values).reshape(-1, width).mean(axis=0, dtype=np.float64)
    return mean if np.isfinite(mean).all() else None

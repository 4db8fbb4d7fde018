"""Arrow tables of output rows: their outcomes, one copy of each, and slices of bounded size."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

INDEX = "__index"

# Far below the 2 GB that one array can hold, and a good size for a Parquet row group.
BATCH_BYTES = 64 << 20
LARGE_ROW_BYTES = 256 << 10
_MAX_CAUSE_CHARS = 300


class Progress(NamedTuple):
    rows: int = 0  # input rows, as are errors
    errors: int = 0
    output_rows: int = 0
    prompt_tokens: int = 0  # a prompt counts once, however many samples it has
    output_tokens: int = 0
    cut_off: int = 0  # answers that ended at max_tokens

    @classmethod
    def total(cls, items: Sequence[Self]) -> Self:
        return cls(*map(sum, zip(*items, strict=True)))

    @classmethod
    def of(cls, outcomes: pa.Table) -> Self:
        rows = indices(outcomes)
        first = np.unique(rows, return_index=True)[1]
        return cls(
            rows=len(first),
            errors=len(failed_rows(outcomes)),
            output_rows=len(rows),
            prompt_tokens=pc.sum(outcomes["num_prompt_tokens"].take(first), min_count=0).as_py(),
            output_tokens=pc.sum(outcomes["num_output_tokens"], min_count=0).as_py(),
            cut_off=pc.sum(pc.equal(outcomes["finish_reason"], "length"), min_count=0).as_py(),
        )


OUTCOME_COLUMNS = {
    "error": pa.string(),
    "error_stage": pa.string(),
    "finish_reason": pa.string(),
    "num_prompt_tokens": pa.int32(),
    "num_output_tokens": pa.int32(),
}
NO_OUTCOMES = pa.schema({INDEX: pa.int64(), **OUTCOME_COLUMNS}).empty_table()


@dataclass(frozen=True)
class ColumnNames:
    """What one stage calls the columns that bookkeeping looks at."""

    prefix: str
    sample: str

    @property
    def error(self) -> str:
        return self.prefix + "error"

    @property
    def for_outcomes(self) -> list[str]:
        return [self.prefix + name for name in OUTCOME_COLUMNS]

    def outcomes(self, table: pa.Table) -> pa.Table:
        """The few small columns that say how each row went, under names that are the same in every stage."""
        columns = {INDEX: table[INDEX]}
        for (name, kind), given in zip(OUTCOME_COLUMNS.items(), self.for_outcomes, strict=True):
            columns[name] = (
                table[given].cast(kind) if given in table.schema.names else pa.nulls(len(table), kind)
            )
        columns["error"] = pc.utf8_slice_codeunits(columns["error"], 0, _MAX_CAUSE_CHARS)
        return pa.table(columns).combine_chunks()

    def samples(self, table: pa.Table) -> np.ndarray:
        has_samples = self.sample in table.schema.names
        return table[self.sample].to_numpy() if has_samples else np.zeros(len(table), np.int32)


def indices(table: pa.Table) -> np.ndarray:
    return np.asarray(table[INDEX].to_numpy())


def failed_rows(table: pa.Table, error: str = "error") -> np.ndarray:
    return np.unique(indices(table)[table[error].is_valid().to_numpy()])


def within(table: pa.Table, rows: range) -> pa.Table:
    index = indices(table)
    return _filtered(table, (index >= rows.start) & (index < rows.stop))


def one_copy(tables: Sequence[pa.Table], rows: range, error: str = "error") -> pa.Table:
    """Each of `rows` from one of `tables`, which are oldest first: the first good copy, or else the last."""
    tables = [within(table, rows) for table in tables]
    chosen = np.full(len(rows), -1)
    is_good = np.zeros(len(rows), bool)
    for number, table in enumerate(tables):
        positions = indices(table) - rows.start
        chosen[positions[~is_good[positions]]] = number
        is_good[np.setdiff1d(positions, failed_rows(table, error) - rows.start)] = True
    schema = tables[-1].schema  # a part differs in where the index is and, from Parquet, in units of time
    tables = [table.select(schema.names) for table in tables]
    kept = [_filtered(table, chosen[indices(table) - rows.start] == n) for n, table in enumerate(tables)]
    return pa.concat_tables(table if table.schema == schema else table.cast(schema) for table in kept)


def take_rows(table: pa.Table, places: np.ndarray) -> pa.Table:
    """As `take`, which goes through a list one number at a time. Large rows are sliced, and not copied."""
    if not len(places) or table.nbytes < LARGE_ROW_BYTES * len(table):
        return table.take(places)
    runs = np.split(places, np.flatnonzero(np.diff(places) != 1) + 1)
    return pa.concat_tables(table.slice(run[0], len(run)) for run in runs)


def spans_within(sizes: np.ndarray, max_bytes: float) -> Iterator[slice]:
    """Consecutive items that together take at most `max_bytes`, or a single one that takes more."""
    ends = np.cumsum(sizes)
    start = 0
    while start < len(sizes):
        stop = max(int(np.searchsorted(ends, ends[start] - sizes[start] + max_bytes, "right")), start + 1)
        yield slice(start, stop)
        start = stop


def to_stream(table: pa.Table, sink: pa.NativeFile, compression: str | None = None) -> None:
    with pa.ipc.new_stream(
        sink, table.schema, options=pa.ipc.IpcWriteOptions(compression=compression)
    ) as out:
        out.write_table(table)


def in_memory(write: Callable[[pa.NativeFile], None]) -> memoryview:
    """What `write` writes, which is called twice: first for the size.

    A growing buffer is copied as it grows, and NumPy asks for huge pages, which cost far fewer page faults.
    """
    write(counter := pa.MockOutputStream())
    data = np.empty(counter.size(), np.uint8)
    write(pa.FixedSizeBufferWriter(pa.py_buffer(data)))
    return data.data


def from_stream(data: bytes | memoryview) -> pa.Table:
    return pa.ipc.open_stream(pa.py_buffer(data)).read_all()


def _filtered(table: pa.Table, mask: np.ndarray) -> pa.Table:
    return table if mask.all() else table.filter(mask)

"""Arrow tables of output rows: their outcomes, one copy of each, and slices of bounded size."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from omni_batch.config.branching import Branching, branchings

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
    pieces: int = 0
    tries: int = 0  # with `retry`, as are the next two
    graded: int = 0  # answers that were tested
    accepted: int = 0

    @classmethod
    def total(cls, items: Sequence[Self]) -> Self:
        return cls(*map(sum, zip(*items, strict=True)))

    @classmethod
    def of(cls, outcomes: pa.Table) -> Self:
        rows = indices(outcomes)
        first = np.unique(rows, return_index=True)[1]
        counts = {
            name: pc.sum(outcomes[name], min_count=0).as_py()
            for name in _COUNTS
            if name in outcomes.column_names
        }
        return cls(
            rows=len(first),
            errors=len(failed_rows(outcomes)),
            output_rows=len(rows),
            prompt_tokens=pc.sum(outcomes["num_prompt_tokens"].take(first), min_count=0).as_py(),
            output_tokens=pc.sum(outcomes["num_output_tokens"], min_count=0).as_py(),
            cut_off=pc.sum(pc.equal(outcomes["finish_reason"], "length"), min_count=0).as_py(),
            **counts,
        )

    @property
    def name(self) -> str:
        """For a file's name."""
        return "_".join(map(str, self if any(self[6:]) else self[:6]))


_COUNTS = ("pieces", "tries", "graded", "accepted")  # further outcomes, of stages that split or retry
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

    branching: Branching
    sample: str
    pieces: tuple[str, ...]  # with `sample`, they order an input row's output rows

    @classmethod
    def of(cls, output_prefix: str, stages: Iterable[Mapping[str, Any]]) -> list[Self]:
        """For each of a job's stages, or of a stored plan's."""
        found = branchings(output_prefix, stages)
        return [
            cls(each, output_prefix + "sample", tuple(found[n].prefix + "piece" for n in each.split_stages))
            for each in found
        ]

    @property
    def prefix(self) -> str:
        return self.branching.prefix

    @property
    def error(self) -> str:
        return self.prefix + "error"

    @property
    def for_outcomes(self) -> list[str]:
        return [self.prefix + name for name in (*OUTCOME_COLUMNS, "attempts", "accepted")]

    def outcomes(self, table: pa.Table) -> pa.Table:
        """The few small columns that say how each row went, under names that are the same in every stage."""
        columns = {INDEX: table[INDEX]}
        for (name, kind), given in zip(OUTCOME_COLUMNS.items(), self.for_outcomes, strict=False):
            columns[name] = (
                table[given].cast(kind) if given in table.schema.names else pa.nulls(len(table), kind)
            )
        columns["error"] = pc.utf8_slice_codeunits(columns["error"], 0, _MAX_CAUSE_CHARS)
        if self.branching.has_branches:  # each output row gets its input row's total, which is counted once
            _, rows = np.unique(indices(table), return_inverse=True)
            totals = (
                np.bincount(rows, columns["num_prompt_tokens"].fill_null(0).to_numpy()) / self.branching.draws
            )
            columns["num_prompt_tokens"] = pa.array(totals[rows].clip(max=2**31 - 1).astype(np.int32))
        if self.branching.splits:
            columns["pieces"] = pc.and_(
                table[self.prefix + "piece"].is_valid(), pc.equal(table[self.sample], 0)
            )
        if self.branching.retries:
            accepted = table[self.prefix + "accepted"]
            columns |= {
                "tries": table[self.prefix + "attempts"],
                "graded": accepted.is_valid(),
                "accepted": accepted,
            }
        return pa.table(columns).combine_chunks()

    def order(self, table: pa.Table) -> list[np.ndarray]:
        """Sort keys for an input row's output rows. Only its first output row has 0 in every key."""
        names = [name for name in (*self.pieces, self.sample) if name in table.schema.names]
        return [table[name].fill_null(0).to_numpy() for name in names] or [np.zeros(len(table), np.int32)]

    def is_first(self, table: pa.Table) -> np.ndarray:
        return np.asarray(~np.any(self.order(table), axis=0))


def indices(table: pa.Table) -> np.ndarray:
    return np.asarray(table[INDEX].to_numpy())


def output_order(table: pa.Table, keys: Sequence[np.ndarray]) -> np.ndarray:
    """The places of a table's rows by input row, and then by the keys from `ColumnNames.order`."""
    return np.lexsort((*keys[::-1], indices(table)))


def run_positions(*keys: np.ndarray) -> np.ndarray:
    """Each item's position within its run of neighbours that agree in every key."""
    places = np.arange(len(keys[0]))
    is_start = places == 0
    for key in keys:
        is_start[1:] |= key[1:] != key[:-1]
    return np.asarray(places - np.maximum.accumulate(np.where(is_start, places, 0)))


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
    """The bytes that `write` produces. It is called twice, the first time to measure them.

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

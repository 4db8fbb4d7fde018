"""Which of a stage's rows are committed. The runner's one way to the journal and the parts."""

from collections.abc import Iterator, Sequence
from contextlib import suppress

import numpy as np
import pyarrow as pa

from omni_batch.config import RunConfig
from omni_batch.errors import RunError
from omni_batch.io.budget import Budget
from omni_batch.store.layout import contains
from omni_batch.store.stage import Extent, Store
from omni_batch.store.tables import INDEX, NO_OUTCOMES, Progress, within
from omni_batch.store.writer import Writer

__all__ = ["INDEX", "Ledger", "Progress", "Writer"]


# Beyond these, looking at a whole cluster's work would take minutes on object storage.
MAX_SEGMENTS_READ = 2000
MAX_TALLIES_READ = 256
MAX_UNSEALED_READ = 64


class Ledger:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._every_row = range(store.shape.rows)
        self._writer: Writer | None = None

    def writer(
        self, rows: range, retry_errors: bool = False, budget: Budget | None = None, stop: int = 0
    ) -> Writer:
        """A context manager. On entry it finishes interrupted seals, and on exit it flushes the journal."""
        self._writer = Writer(self._store, rows, retry_errors, budget or Budget(RunConfig()), stop)
        return self._writer

    def pending(self, rows: range, retry_errors: bool = False) -> Iterator[np.ndarray]:
        """The sorted indices still to compute, part by part. Rows given to the open writer are left out."""
        writer = self._writer
        if writer and writer.is_open and writer.retry_errors == retry_errors and contains(writer.rows, rows):
            yield from writer.pending(rows)
            return
        for extent in self._store.extents(rows):
            if len(positions := np.flatnonzero(self._store.missing(extent, retry_errors))):
                yield positions + extent.rows.start

    def progress(self, rows: range | None = None) -> Progress:
        """Counts of committed rows. With thousands of segments, a row journalled twice may count twice."""
        extents = self._store.extents(self._every_row if rows is None else rows)
        exact = sum(len(extent.segments) for extent in extents) <= MAX_SEGMENTS_READ

        def count(extent: Extent) -> Progress:
            if extent.part is None and not (exact and extent.segments):
                named = Progress.total([s.progress for s in extent.segments if s.rows.start in extent.rows])
                return named._replace(rows=min(named.rows, len(extent.rows)))
            tally = extent.tally if exact or not extent.part else extent.part.tally
            if tally and tally.progress.rows == len(extent.rows):
                return tally.progress
            return Progress.of(self._store.outcomes(extent))

        return Progress.total([counts for extent in extents for counts in self._store.examine(extent, count)])

    def is_complete(self, rows: range | None = None) -> bool:
        """Whether each row is in exactly one sealed part."""
        extents = self._store.extents(self._every_row if rows is None else rows)
        return all(extent.part and not extent.strays for extent in extents)

    def failures(self) -> pa.Table:
        """`INDEX`, `error` (shortened) and `error_stage` of failed rows, from parts spread over the job."""
        store = self._store
        extents = store.extents(self._every_row)
        tallies = [tally for extent in extents if (tally := extent.tally) and tally.progress.errors]
        in_play = [extent for extent in extents if not extent.tally and (extent.part or extent.segments)]
        tables = []
        with suppress(FileNotFoundError):  # another shard has just retried those rows
            tables += store.parts.failures(_spread(tallies, MAX_TALLIES_READ))
        for extent in _spread(in_play, MAX_UNSEALED_READ):
            tables += [t.filter(t["error"].is_valid()) for t in store.examine(extent, store.outcomes)]
        return pa.concat_tables(
            each.select([INDEX, "error", "error_stage"]) for each in [NO_OUTCOMES, *tables]
        )

    def read(self, rows: range, columns: Sequence[str] | None = None) -> Iterator[pa.Table]:
        """Sealed rows in input order, a part at a time. `INDEX` comes only if `columns` names it."""
        for extent in self._store.extents(rows):
            if extent.part is None:
                raise RunError(f"rows {extent.rows.start} to {extent.rows.stop - 1} are not yet in a part.")
            table = within(self._store.parts.read(extent.part, columns), extent.rows)
            yield table.drop_columns(INDEX) if columns is None else table.select(list(columns))

    def schema(self) -> pa.Schema:
        """Of the sealed parts, of which there must be one."""
        return self._store.parts.schema(next(e.part for e in self._store.extents(self._every_row) if e.part))

    def write_empty(self, schema: pa.Schema) -> None:
        """Write the one part of a job with no rows."""
        if INDEX in schema.names:
            schema = schema.remove(schema.get_field_index(INDEX))
        self._store.parts.write(range(0), self._store.with_features(schema), [])


def _spread[T](items: list[T], most: int) -> list[T]:
    return items[:: max(1, -(-len(items) // most))]

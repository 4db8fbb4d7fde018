"""Moving rows from the journal into parts. Every step is idempotent, and safe to interrupt."""

import threading
from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np
import pyarrow as pa

from omni_batch.io.budget import Account
from omni_batch.store.journal import Segment
from omni_batch.store.layout import contains, overlap
from omni_batch.store.lease import leases
from omni_batch.store.parts import Part
from omni_batch.store.spool import COPIES, Spool, open_spool
from omni_batch.store.stage import Extent, Store
from omni_batch.store.tables import INDEX, indices, one_copy, output_order, spans_within

SMALL_SEGMENT_BYTES = 4 << 20


class Cancelled(Exception):
    """The runner is stopping, and leaves this seal to the next."""


class Sealer:
    """Does the sealing for one runner's range of rows."""

    def __init__(self, store: Store, rows: range, account: Account) -> None:
        self._store = store
        self._account = account
        self._rows = rows
        self.cancelled = threading.Event()

    def settle(self, rows: range) -> bool:
        """Seal whatever of `rows` can be sealed. True if all of them are now in parts."""
        extents = self._store.extents(rows)
        while strays := [stray for extent in extents for stray in extent.strays]:
            for stray in strays:
                self._return_to_journal(stray)
            extents = self._store.extents(rows)
        sealed = [all(self._store.examine(extent, self._settle)) for extent in extents]
        return all(sealed)

    def compact(self, rows: range) -> None:
        """Merge small segments, so that a slow part stays cheap to resume and to seal."""
        for extent in self._store.extents(rows):
            self._store.examine(extent, self._compact)

    def _compact(self, extent: Extent) -> None:
        journal = self._store.journal
        max_bytes = self._account.limit // COPIES
        largest = min(SMALL_SEGMENT_BYTES, max_bytes // 8)
        small = [s for s in extent.segments if s.size < largest and contains(extent.rows, s.rows)]
        for group in _groups(small, max_bytes):
            if len(group) > 1:
                self._account.charge(size := COPIES * sum(segment.size for segment in group))
                try:
                    journal.append([one_copy(journal.read(group), extent.rows, self._store.columns.error)])
                finally:
                    self._account.release(size)
                journal.delete(group)

    def _settle(self, extent: Extent) -> bool:
        if extent.part is None:
            if not self._seal(extent):
                return False
        elif not extent.tally:
            self._correct(extent, extent.part)
        self._drop_spent(extent)
        return True

    def _seal(self, extent: Extent) -> bool:
        store = self._store
        if sum(segment.progress.rows for segment in extent.segments) < len(extent.rows):
            return False
        with open_spool(self._account) as spool:
            chosen = one_copy(self._spooled(spool, extent.segments), extent.rows)
            if len(np.unique(indices(chosen))) < len(extent.rows):
                return False
            part = self._write(extent.rows, spool, chosen)
        store.parts.write_tally(part, chosen.drop_columns(["order", "place"]), ())
        store.journal.delete([segment for segment in extent.segments if contains(extent.rows, segment.rows)])
        return True

    def _correct(self, extent: Extent, part: Part) -> None:
        """Merge retried rows into a sealed part, or finish a seal that got as far as writing it."""
        store = self._store
        merged: Sequence[Segment] | None = None
        # Two shards can share a part from an earlier sharding, and each may overwrite the other's merge. So
        # neither deletes a segment while the other runs, and each looks again after it has written.
        while (current := store.extents(part.rows)[0]).part and current.corrections != merged:
            part, merged = current.part, current.corrections
            before = store.parts.outcomes(part)
            after = one_copy([before, *store.journal.outcomes(merged)], part.rows)
            written = part
            if not after.sort_by(INDEX).equals(before):
                with open_spool(self._account) as spool:
                    corrections = self._spooled(spool, merged)
                    sealed = store.parts.read(part, reduce=partial(self._add, spool))
                    written = self._write(part.rows, spool, one_copy([sealed, *corrections], part.rows))
            store.parts.write_tally(written, after, part.tallies)
        if merged and (extent.rows == part.rows or not self._has_live_neighbour(part)):
            store.journal.delete(merged)

    def _has_live_neighbour(self, part: Part) -> bool:
        others = [held for held in leases(self._store.folder) if not overlap(held.rows, self._rows)]
        return any(held.live and overlap(held.rows, part.rows) for held in others)

    def _drop_spent(self, extent: Extent) -> None:
        """Delete another sharding's segments that reach beyond the extent, once all their rows are sealed."""
        whole = extent.part.rows if extent.part else extent.rows
        if reaching := [segment for segment in extent.segments if not contains(whole, segment.rows)]:
            around = range(min(s.rows.start for s in reaching), max(s.rows.stop for s in reaching))
            gaps = [other.rows for other in self._store.extents(around) if other.part is None]
            self._store.journal.delete([s for s in reaching if not any(overlap(s.rows, gap) for gap in gaps)])

    def _return_to_journal(self, stray: Part) -> None:
        try:
            self._store.journal.append([self._store.parts.read(stray)])
        except FileNotFoundError:  # a neighbour was quicker
            return
        self._store.parts.delete(stray)

    def _spooled(self, spool: Spool, segments: Sequence[Segment]) -> list[pa.Table]:
        """`_add` each segment. The newest goes first, and so decides the schema."""
        added = []
        for group in _groups(segments[::-1], spool.slice_bytes):
            self._stop_if_cancelled()
            added += [self._add(spool, table) for table in self._store.journal.read(group)]
        return added[::-1]

    def _add(self, spool: Spool, table: pa.Table) -> pa.Table:
        """Returns the rows' outcomes, with each one's `order` and its `place` in the spool."""
        columns = self._store.columns
        outcomes = columns.outcomes(table)
        outcomes = outcomes.take(np.arange(len(table)))  # a copy, which does not keep the rows alive
        keys = [key.astype(np.int32) for key in columns.order(table)]
        outcomes = outcomes.append_column(
            "order", pa.StructArray.from_arrays(keys, [str(n) for n in range(len(keys))])
        )
        return outcomes.append_column("place", pa.array(spool.add(table.drop_columns(INDEX))))

    def _write(self, rows: range, spool: Spool, chosen: pa.Table) -> Part:
        order = [each.to_numpy() for each in chosen["order"].flatten()]
        if np.count_nonzero(~np.any(order, axis=0)) != len(rows):
            raise ValueError(f"each of rows {rows.start} to {rows.stop - 1} must have sample 0 exactly once.")
        places = chosen["place"].to_numpy()[output_order(chosen, order)]

        def slices() -> Iterator[pa.Table]:
            for table in spool.take(places):
                self._stop_if_cancelled()
                yield table

        schema = self._store.with_features(spool.schema)
        return self._store.parts.write(rows, schema, slices(), spool.scratch_if_large())

    def _stop_if_cancelled(self) -> None:
        if self.cancelled.is_set():
            raise Cancelled


def _groups(segments: Sequence[Segment], max_bytes: int) -> Iterator[Sequence[Segment]]:
    return (segments[span] for span in spans_within(np.array([each.size for each in segments]), max_bytes))

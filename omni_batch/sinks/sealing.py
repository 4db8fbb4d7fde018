"""Moving rows from the journal into parts. Every step may be interrupted, and done again by anyone."""

import threading
from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa

from omni_batch.sinks.journal import Segment
from omni_batch.sinks.layout import contains, overlap
from omni_batch.sinks.lease import leases
from omni_batch.sinks.parts import Part
from omni_batch.sinks.store import Piece, Store
from omni_batch.sinks.tables import INDEX, in_order, indices, one_copy

SMALL_SEGMENT_BYTES = 4 << 20


class Cancelled(Exception):
    """The runner is stopping, and leaves this seal to the next."""


class Sealer:
    """Does the sealing for one runner's range of rows."""

    def __init__(self, store: Store, rows: range) -> None:
        self._store = store
        self._rows = rows
        self.cancelled = threading.Event()

    def settle(self, rows: range) -> bool:
        """Seal whatever of `rows` can be sealed. True if all of them are now in parts."""
        pieces = self._store.pieces(rows)
        while strays := [stray for piece in pieces for stray in piece.strays]:
            for stray in strays:
                self._return_to_journal(stray)
            pieces = self._store.pieces(rows)
        sealed = [all(self._store.examine(piece, self._settle)) for piece in pieces]
        return all(sealed)

    def compact(self, rows: range) -> None:
        """Merge small segments, so that a slow part stays cheap to resume and to seal."""
        for piece in self._store.pieces(rows):
            self._store.examine(piece, self._compact)

    def _compact(self, piece: Piece) -> None:
        journal = self._store.journal
        small = [s for s in piece.segments if s.size < SMALL_SEGMENT_BYTES and contains(piece.rows, s.rows)]
        if len(small) > 1:
            journal.append([one_copy(journal.read(small), piece.rows, self._store.columns.error)])
            journal.delete(small)

    def _settle(self, piece: Piece) -> bool:
        if piece.part is None:
            if not self._seal(piece):
                return False
        elif not piece.tally:
            self._correct(piece, piece.part)
        self._drop_spent(piece)
        return True

    def _seal(self, piece: Piece) -> bool:
        store = self._store
        if sum(segment.progress.rows for segment in piece.segments) < len(piece.rows):
            return False
        table = one_copy(store.journal.read(piece.segments), piece.rows, store.columns.error)
        if len(np.unique(indices(table))) < len(piece.rows):
            return False
        store.parts.write_tally(self._write(piece.rows, table), store.columns.outcomes(table), ())
        store.journal.delete([segment for segment in piece.segments if contains(piece.rows, segment.rows)])
        return True

    def _correct(self, piece: Piece, part: Part) -> None:
        """Merge retried rows into a sealed part, or finish a seal that got as far as writing it."""
        store = self._store
        merged: Sequence[Segment] | None = None
        # Two shards can share a part from an earlier sharding, and each may overwrite the other's merge. So
        # neither deletes a segment while the other runs, and each looks again after it has written.
        while (current := store.pieces(part.rows)[0]).part and current.corrections != merged:
            part, merged = current.part, current.corrections
            before = store.parts.outcomes(part)
            after = one_copy([before, *store.journal.outcomes(merged)], part.rows)
            written = part
            if not after.sort_by(INDEX).equals(before):
                tables = [store.parts.read(part), *store.journal.read(merged)]
                written = self._write(part.rows, one_copy(tables, part.rows, store.columns.error))
            store.parts.write_tally(written, after, part.tallies)
        if merged and (piece.rows == part.rows or not self._has_live_neighbour(part)):
            store.journal.delete(merged)

    def _has_live_neighbour(self, part: Part) -> bool:
        others = [held for held in leases(self._store.plan.folder) if not overlap(held.rows, self._rows)]
        return any(held.live and overlap(held.rows, part.rows) for held in others)

    def _drop_spent(self, piece: Piece) -> None:
        """Delete another sharding's segments that reach beyond the piece, once all their rows are sealed."""
        whole = piece.part.rows if piece.part else piece.rows
        if reaching := [segment for segment in piece.segments if not contains(whole, segment.rows)]:
            around = range(min(s.rows.start for s in reaching), max(s.rows.stop for s in reaching))
            gaps = [other.rows for other in self._store.pieces(around) if other.part is None]
            self._store.journal.delete([s for s in reaching if not any(overlap(s.rows, gap) for gap in gaps)])

    def _return_to_journal(self, stray: Part) -> None:
        try:
            self._store.journal.append([self._store.parts.read(stray)])
        except FileNotFoundError:  # a neighbour was quicker
            return
        self._store.parts.delete(stray)

    def _write(self, rows: range, table: pa.Table) -> Part:
        samples = self._store.columns.samples(table)
        if np.count_nonzero(samples == 0) != len(rows):
            raise ValueError(f"each of rows {rows.start} to {rows.stop - 1} must have sample 0 exactly once.")
        order = np.lexsort((samples, indices(table)))
        table = table.drop_columns(INDEX)
        return self._store.parts.write(
            rows, self._store.with_features(table.schema), self._slices(table, order)
        )

    def _slices(self, table: pa.Table, order: np.ndarray) -> Iterator[pa.Table]:
        for batch in in_order(table, order):
            if self.cancelled.is_set():
                raise Cancelled
            yield batch

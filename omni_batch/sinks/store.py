"""One stage's parts and journal, seen together as pieces of the index space."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple, TypeVar

import numpy as np
import pyarrow as pa

from omni_batch.errors import RunError
from omni_batch.sinks.journal import Journal, Segment
from omni_batch.sinks.layout import DATA, STAGES, contains, overlap
from omni_batch.sinks.parts import Part, Parts, Tally
from omni_batch.sinks.tables import NO_OUTCOMES, Columns, failed_rows, indices, one_copy

if TYPE_CHECKING:
    from omni_batch.plan import Plan

T = TypeVar("T")

_RELISTINGS = 8


class Piece(NamedTuple):
    """Consecutive rows that lie in one sealed part, or that will become one."""

    rows: range  # fewer than the part's, where that reaches beyond the range asked for
    part: Part | None
    segments: Sequence[Segment]
    strays: Sequence[Part] = ()  # parts that overlap this one, left by a runner wrongly thought dead

    @property
    def corrections(self) -> list[Segment]:
        """Segments that may hold better rows than the sealed part does."""
        return [segment for segment in self.segments if self.part and contains(self.part.rows, segment.rows)]

    @property
    def tally(self) -> Tally | None:
        """The part's tally, if it is known to be up to date. Segments are the last thing a seal removes."""
        return self.part.tally if self.part and not self.corrections else None


class Store:
    def __init__(self, plan: "Plan", stage: int) -> None:
        job = plan.job
        state = f"{STAGES}/{stage}"
        is_last = stage == len(job.stages) - 1
        directory, format = (DATA, job.output.format) if is_last else (f"{state}/parts", "arrow")
        self.plan = plan
        self.columns = Columns(job.prefix(job.stages[stage]), job.output.prefix + "sample")
        self.journal = Journal(plan.folder, f"{state}/journal", self.columns)
        self.parts = Parts(plan.folder, directory, f"{state}/tallies", format, self.columns)

    def pieces(self, rows: range) -> list[Piece]:
        """`rows`, cut at multiples of `part_rows` and at the edges of sealed parts, as storage now stands."""
        if not rows:
            return []
        size = self.plan.part_rows
        cells = range(rows.start // size * size, -(-rows.stop // size) * size)
        segments, parts = defaultdict(list), defaultdict(list)
        # Rows move from the journal into parts, so listing in this order overlooks none.
        for segment in self.journal.segments(cells):
            segments[segment.rows.start // size].append(segment)
        for part in self.parts.starting_in(cells):
            parts[part.rows.start // size].append(part)
        return [
            Piece(span, sealed, [s for s in segments[start // size] if overlap(s.rows, span)], strays)
            for start in cells[::size]
            for whole, sealed, strays in _cut(range(start, start + size), parts[start // size])
            if (span := overlap(whole, rows))
        ]

    def with_features(self, schema: pa.Schema) -> pa.Schema:
        """Carry over the metadata by which `datasets` knows a kept column for an image or for audio."""
        features = (self.plan.source.schema.metadata or {}).get(b"huggingface")
        return (
            schema.with_metadata({b"huggingface": features, **(schema.metadata or {})})
            if features
            else schema
        )

    def examine(self, piece: Piece, look: Callable[[Piece], T]) -> list[T]:
        """`look` at a piece or, if a seal has removed its files since they were listed, at what it became."""
        pieces = [piece]
        for _ in range(_RELISTINGS):
            try:
                return [look(current) for current in pieces]
            except FileNotFoundError:
                pieces = self.pieces(piece.rows)
        raise RunError(f"the files for rows from {piece.rows.start} in {self.plan.folder} keep vanishing.")

    def outcomes(self, piece: Piece) -> pa.Table:
        """The outcomes of the piece's committed rows."""
        if piece.part:
            tables = [self.parts.outcomes(piece.part), *self.journal.outcomes(piece.corrections)]
        else:
            tables = self.journal.outcomes(piece.segments)
        return one_copy(tables, piece.rows) if tables else NO_OUTCOMES

    def missing(self, piece: Piece, retry_errors: bool) -> np.ndarray:
        """A mask over the piece's rows: true for those still to compute."""
        return np.concatenate(self.examine(piece, lambda current: self._missing(current, retry_errors)))

    def _missing(self, piece: Piece, retry_errors: bool) -> np.ndarray:
        mask = np.full(len(piece.rows), piece.part is None)
        if piece.part is None and not piece.segments:
            return mask
        if piece.part and (not retry_errors or (piece.tally and not piece.tally.progress.errors)):
            return mask
        if piece.tally:
            outcomes = one_copy(self.parts.failures([piece.tally]), piece.rows)
        else:
            outcomes = self.outcomes(piece)
        mask[indices(outcomes) - piece.rows.start] = False
        mask[failed_rows(outcomes) - piece.rows.start] = retry_errors
        return mask


def _cut(cell: range, parts: list[Part]) -> Iterator[tuple[range, Part | None, list[Part]]]:
    """The parts of a cell and the gaps between them. Where parts overlap, the first and longest counts."""
    position = cell.start
    for part in sorted(parts, key=lambda part: (part.rows.start, -part.rows.stop)):
        if part.rows.start >= position:
            yield range(position, part.rows.start), None, []
            strays = [other for other in parts if other is not part and other.rows.start in part.rows]
            yield part.rows, part, strays
            position = part.rows.stop
    yield range(position, cell.stop), None, []

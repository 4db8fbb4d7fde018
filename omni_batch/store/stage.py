"""One stage's parts and journal, seen together as extents of the index space."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
import pyarrow as pa

from omni_batch.errors import RunError
from omni_batch.io.folder import Folder
from omni_batch.store.journal import Journal, Segment
from omni_batch.store.layout import DATA, STAGES, contains, overlap
from omni_batch.store.parts import Part, Parts, Tally
from omni_batch.store.tables import NO_OUTCOMES, ColumnNames, failed_rows, indices, one_copy, output_order

_RELISTINGS = 8


class Extent(NamedTuple):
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


@dataclass(frozen=True)
class Shape:
    """All that the store needs to know of a job."""

    rows: int
    part_rows: int
    format: str  # of the last stage's parts
    stages: Sequence[ColumnNames]
    features: bytes | None = None  # the source's `datasets` metadata
    edition: int = 1  # raised by each run.update

    @classmethod
    def of(
        cls,
        rows: int,
        part_rows: int,
        output: Mapping[str, Any],
        stages: Iterable[Mapping[str, Any]],
        features: bytes | None = None,
        edition: int = 1,
    ) -> Self:
        """From sections of a job, or of a stored plan."""
        columns = ColumnNames.of(output["prefix"], stages)
        return cls(rows, part_rows, output["format"], columns, features, edition)


class Store:
    def __init__(self, folder: Folder, shape: Shape, stage: int) -> None:
        state = f"{STAGES}/{stage}"
        is_last = stage == len(shape.stages) - 1
        directory, format = (DATA, shape.format) if is_last else (f"{state}/parts", "arrow")
        self.folder, self.shape = folder, shape
        self.columns = shape.stages[stage]
        self.journal = Journal(folder, f"{state}/journal", self.columns)
        self.parts = Parts(folder, directory, f"{state}/tallies", format, self.columns, shape.edition)

    def extents(self, rows: range) -> list[Extent]:
        """`rows`, cut at multiples of `part_rows` and at the edges of sealed parts."""
        if not rows:
            return []
        size = self.shape.part_rows
        cells = range(rows.start // size * size, -(-rows.stop // size) * size)
        segments, parts = defaultdict(list), defaultdict(list)
        # Rows move from the journal into parts, so listing in this order overlooks none.
        for segment in self.journal.segments(cells):
            segments[segment.rows.start // size].append(segment)
        for part in self.parts.starting_in(cells):
            parts[part.rows.start // size].append(part)
        return [
            Extent(span, sealed, [s for s in segments[start // size] if overlap(s.rows, span)], strays)
            for start in cells[::size]
            for whole, sealed, strays in _cut(range(start, start + size), parts[start // size])
            if (span := overlap(whole, rows))
        ]

    def with_features(self, schema: pa.Schema) -> pa.Schema:
        """Carry over the metadata by which `datasets` knows a kept column for an image or for audio."""
        features = self.shape.features
        return (
            schema.with_metadata({b"huggingface": features, **(schema.metadata or {})})
            if features
            else schema
        )

    def examine[T](self, extent: Extent, look: Callable[[Extent], T]) -> list[T]:
        """Call `look` on an extent. If a concurrent seal removed its files, list it again and retry."""
        extents = [extent]
        for _ in range(_RELISTINGS):
            try:
                return [look(current) for current in extents]
            except FileNotFoundError:
                extents = self.extents(extent.rows)
        raise RunError(f"the files for rows from {extent.rows.start} in {self.folder} keep vanishing.")

    def outcomes(self, extent: Extent) -> pa.Table:
        """The outcomes of the extent's committed rows."""
        if extent.part:
            tables = [self.parts.outcomes(extent.part), *self.journal.outcomes(extent.corrections)]
        else:
            tables = self.journal.outcomes(extent.segments)
        return one_copy(tables, extent.rows) if tables else NO_OUTCOMES

    def unsealed(self, extent: Extent) -> pa.Table:
        """The committed rows of an extent that has segments and no part, in the order of a part's."""
        table = one_copy(self.journal.read(extent.segments), extent.rows, self.columns.error)
        return table.take(output_order(table, self.columns.order(table)))

    def missing(self, extent: Extent, retry_errors: bool) -> np.ndarray:
        """A mask over the extent's rows: true for those still to compute."""
        return np.concatenate(self.examine(extent, lambda current: self._missing(current, retry_errors)))

    def _missing(self, extent: Extent, retry_errors: bool) -> np.ndarray:
        mask = np.full(len(extent.rows), extent.part is None)
        if extent.part is None and not extent.segments:
            return mask
        if extent.part and (not retry_errors or (extent.tally and not extent.tally.progress.errors)):
            return mask
        if extent.tally:
            outcomes = one_copy(self.parts.failures([extent.tally]), extent.rows)
        else:
            outcomes = self.outcomes(extent)
        mask[indices(outcomes) - extent.rows.start] = False
        mask[failed_rows(outcomes) - extent.rows.start] = retry_errors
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

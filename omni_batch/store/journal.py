"""The journal: immutable segments that hold finished rows until their part can be sealed.

A segment is two Arrow streams, the rows' outcomes and then the rows, so that resuming reads only the first.
"""

import time
import uuid
from collections.abc import Sequence
from typing import NamedTuple

import pyarrow as pa

from omni_batch.io.folder import Folder
from omni_batch.store.layout import parse_span, span_name, span_prefix
from omni_batch.store.tables import (
    BATCH_BYTES,
    LARGE_ROW_BYTES,
    ColumnNames,
    Progress,
    from_stream,
    in_memory,
    indices,
    to_stream,
)


class Segment(NamedTuple):
    name: str
    rows: range  # from its first row to its last; there may be gaps
    size: int
    outcome_bytes: int
    written_ns: int
    progress: Progress


class Journal:
    def __init__(self, folder: Folder, directory: str, columns: ColumnNames) -> None:
        self._folder = folder
        self._directory = directory
        self._columns = columns

    def segments(self, rows: range) -> list[Segment]:
        """The segments that start within `rows`, oldest first."""
        found = []
        for name, size in self._folder.sizes(self._directory, span_prefix(rows)).items():
            if (span := parse_span(name)).start in rows:
                _, counts, outcome_bytes, written_ns, _ = name.split(".")
                progress = Progress(*map(int, counts.split("_")))
                path = f"{self._directory}/{name}"
                found.append(Segment(path, span, size, int(outcome_bytes), int(written_ns), progress))
        return sorted(found, key=lambda segment: segment.written_ns)

    def append(self, tables: Sequence[pa.Table]) -> None:
        """Write a segment for each table. None may reach across a multiple of `part_rows`."""
        files = dict(map(self._encode, tables))
        self._folder.fence()
        self._folder.write_many(files)

    def outcomes(self, segments: Sequence[Segment]) -> list[pa.Table]:
        heads = self._folder.read_many({segment.name: segment.outcome_bytes for segment in segments})
        return [from_stream(head) for head in heads]

    def read(self, segments: Sequence[Segment]) -> list[pa.Table]:
        files = self._folder.read_many({segment.name: segment.size for segment in segments})
        return [
            from_stream(memoryview(file)[s.outcome_bytes :]) for s, file in zip(segments, files, strict=True)
        ]

    def delete(self, segments: Sequence[Segment]) -> None:
        self._folder.delete([segment.name for segment in segments])

    def _encode(self, table: pa.Table) -> tuple[str, memoryview]:
        outcomes, index = self._columns.outcomes(table), indices(table)
        to_stream(outcomes, counter := pa.MockOutputStream())
        outcome_bytes = counter.size()
        rows = (
            table.combine_chunks()
            if table.nbytes < min(LARGE_ROW_BYTES * len(table), 2 * BATCH_BYTES)
            else table
        )

        def write(sink: pa.NativeFile) -> None:
            to_stream(outcomes, sink)
            to_stream(rows, sink)

        span = span_name(range(int(index.min()), int(index.max()) + 1))
        counts = Progress.of(outcomes).name
        name = f"{span}.{counts}.{outcome_bytes}.{time.time_ns()}.{uuid.uuid4().hex[:12]}"
        return f"{self._directory}/{name}", in_memory(write)

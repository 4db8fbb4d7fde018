"""Part files, and the tally beside each, whose name gives its counts so that a listing shows progress."""

import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import BinaryIO, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from omni_batch.io.folder import Folder
from omni_batch.store.layout import PART_NAME, parse_span, part_name, span_name, span_prefix
from omni_batch.store.tables import INDEX, ColumnNames, Progress, from_stream, in_memory, to_stream


class Tally(NamedTuple):
    """The file holds the outcomes of the part's failed rows."""

    name: str
    part_size: int
    progress: Progress


class Part(NamedTuple):
    name: str
    rows: range
    size: int
    tallies: Sequence[Tally]

    @property
    def tally(self) -> Tally | None:
        """None where a seal was interrupted."""
        matches = len(self.tallies) == 1 and self.tallies[0].part_size == self.size
        return self.tallies[0] if matches else None


class Parts:
    def __init__(
        self, folder: Folder, directory: str, tallies: str, format: str, columns: ColumnNames, edition: int
    ) -> None:
        self._edition = edition
        self._folder = folder
        self._directory = directory
        self._tallies = tallies
        self._format = format
        self._columns = columns

    def starting_in(self, rows: range) -> list[Part]:
        prefix = span_prefix(rows)
        tallies = defaultdict(list)
        for name in self._folder.sizes(self._tallies, prefix):
            span, counts, part_size = name.split(".")
            progress = Progress(*map(int, counts.split("_")))
            tallies[span].append(Tally(f"{self._tallies}/{name}", int(part_size), progress))
        parts = [
            Part(f"{self._directory}/{name}", parse_span(name[5:]), size, tallies[name[5:30]])
            for name, size in self._folder.sizes(self._directory, f"part-{prefix}").items()
            if PART_NAME.fullmatch(name)
        ]
        return [part for part in parts if part.rows and part.rows.start in rows]

    def write(
        self, rows: range, schema: pa.Schema, slices: Iterable[pa.Table], scratch: str | None = None
    ) -> Part:
        """Write or replace the part for `rows`, by way of memory or of the local file `scratch`.

        Each slice becomes a row group. An Arrow file needs the same dictionaries in all of them.
        """

        def encode(sink: pa.NativeFile) -> None:
            if self._format == "parquet":
                # Trying a dictionary on embeddings costs time and never pays.
                flat = [field.name for field in schema if not pa.types.is_nested(field.type)]
                writer = pq.ParquetWriter(sink, schema, compression="zstd", use_dictionary=flat)
            else:
                writer = pa.ipc.new_file(sink, schema)
            with writer:
                for table in slices:
                    writer.write_table(table)

        if self._format == "arrow" and not scratch:
            slices = list(slices)
            data = in_memory(encode)
        elif scratch:
            with pa.OSFile(scratch, "wb") as file:
                encode(file)
        else:
            encode(sink := pa.BufferOutputStream())
            data = memoryview(sink.getvalue())
        name = f"{self._directory}/{part_name(rows, self._edition, self._format)}"
        self._folder.fence()
        if scratch:
            self._folder.upload(name, scratch)
            return Part(name, rows, os.path.getsize(scratch), ())
        self._folder.write(name, data)
        return Part(name, rows, len(data), ())

    def write_tally(self, part: Part, outcomes: pa.Table, replaces: Sequence[Tally]) -> None:
        counts = Progress.of(outcomes).name
        name = f"{self._tallies}/{span_name(part.rows)}.{counts}.{part.size}"
        sink = pa.BufferOutputStream()
        to_stream(outcomes.filter(outcomes["error"].is_valid()), sink, compression="zstd")
        self._folder.write(name, memoryview(sink.getvalue()))
        self._folder.delete([tally.name for tally in replaces if tally.name != name])

    def read(
        self,
        part: Part,
        columns: Sequence[str] | None = None,
        reduce: Callable[[pa.Table], pa.Table] = lambda table: table,
    ) -> pa.Table:
        """Read `INDEX` and those of `columns` that exist, applying `reduce` to each row group. After an
        outage the read restarts, so `reduce` may see a row group twice."""
        names = self._columns
        wanted = None if columns is None else {*columns, *names.pieces, names.sample, names.error}
        parse = _read_parquet if self._format == "parquet" else _read_arrow

        def indexed(file: BinaryIO) -> Iterator[pa.Table]:
            # Each input row's pieces and samples are together and count from 0, so the index is not stored.
            last = part.rows.start - 1
            for table in parse(file, wanted):
                is_first = names.is_first(table)
                yield table.append_column(INDEX, pa.array(last + np.cumsum(is_first), pa.int64()))
                last += int(is_first.sum())

        return self._folder.load(part.name, lambda file: pa.concat_tables(map(reduce, indexed(file))))

    def schema(self, part: Part) -> pa.Schema:
        is_parquet = self._format == "parquet"
        return self._folder.load(
            part.name, pq.read_schema if is_parquet else lambda f: pa.ipc.open_file(f).schema
        )

    def outcomes(self, part: Part) -> pa.Table:
        return self._columns.outcomes(self.read(part, self._columns.for_outcomes))

    def failures(self, tallies: Sequence[Tally]) -> list[pa.Table]:
        """Read to their ends: since the listing, a retry may have written a longer tally of the same name."""
        return list(map(from_stream, self._folder.read_many({tally.name: None for tally in tallies})))

    def delete(self, part: Part) -> None:
        self._folder.delete([*(tally.name for tally in part.tallies), part.name])


def _read_parquet(file: BinaryIO, wanted: set[str] | None) -> Iterator[pa.Table]:
    reader = pq.ParquetFile(file, pre_buffer=False)
    columns = None if wanted is None else [name for name in reader.schema_arrow.names if name in wanted]
    for number in range(reader.num_row_groups):
        yield reader.read_row_group(number, columns, use_threads=False)


def _read_arrow(file: BinaryIO, wanted: set[str] | None) -> Iterator[pa.Table]:
    names = pa.ipc.open_file(file).schema.names
    fields = [n for n, name in enumerate(names) if wanted is None or name in wanted]
    options = pa.ipc.IpcReadOptions(included_fields=fields, use_threads=False)
    reader = pa.ipc.open_file(file, options=options)
    if not reader.num_record_batches:
        yield reader.read_all()
    for number in range(reader.num_record_batches):
        yield pa.Table.from_batches([reader.get_batch(number)])

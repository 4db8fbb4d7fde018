"""Arrow IPC, as a file (Feather) or as a stream (what `save_to_disk` writes)."""

import mmap
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import islice
from typing import Any

import pyarrow as pa

from omni_batch.arrow.types import without_views
from omni_batch.sources.reader import (
    BATCH_ROWS,
    MARK_BYTES,
    Batch,
    FileReader,
    Scan,
    blank,
    slices,
    unreadable,
)

FILE_MAGIC = b"ARROW1"


class ArrowReader(FileReader):
    def scan(self, limit: int | None) -> Scan:
        starts = [0]
        with self._open() as (stored, release):
            schema = _open_ipc(stored, []).schema
            for batch in _batches(_open_ipc(stored, [0]), 0):
                if limit is not None and starts[-1] >= limit:
                    return Scan(starts[-1], schema, self._marks(starts), is_whole=False)
                starts.append(starts[-1] + batch.num_rows)
                release()
        return Scan(starts[-1], schema, self._marks(starts))

    def read(self, scan: Scan, start: int, schema: pa.Schema) -> Iterator[Batch]:
        fields = [index for index, name in enumerate(scan.schema.names) if name in schema.names]
        if not fields:
            yield Batch(blank(scan.num_rows - start))
            return
        names = [scan.schema.names[index] for index in fields]
        position, first_batch = scan.mark_before(start)
        with self._open() as (stored, release):
            try:
                for batch in _batches(_open_ipc(stored, fields), first_batch):
                    if position + batch.num_rows > start:
                        for piece in _copies(batch.select(names).slice(max(0, start - position))):
                            yield piece
                            start += piece.table.num_rows
                            release()
                    position += batch.num_rows
                    release()
            except MemoryError:
                raise
            except (pa.ArrowException, OSError) as error:  # in a column that the scan did not load
                yield from unreadable(scan.num_rows - start, f"the file is corrupt from here on: {error}")

    def _marks(self, starts: list[int]) -> list[tuple[int, int]]:
        """The first rows of some of the batches, with the batches' numbers."""
        step = max(1, len(starts) * MARK_BYTES // self.file.size)
        return [(starts[number], number) for number in range(step, len(starts) - 1, step)]

    @contextmanager
    def _open(self) -> Iterator[tuple[Any, Callable[[], None]]]:
        """The file, and a way to give back the memory of what has been read.

        A local file is mapped, as Arrow can read no less than a record batch, which may be the whole file.
        """
        if not self.file.is_local or self.file.size == 0:
            with self.file.stream() as stored:
                yield stored, lambda: None
            return
        with open(self.file.path, "rb") as handle:
            mapped = mmap.mmap(handle.fileno(), 0, access=mmap.ACCESS_READ)
        yield pa.BufferReader(pa.py_buffer(mapped)), lambda: mapped.madvise(mmap.MADV_DONTNEED)


def _open_ipc(stored: Any, fields: list[int]) -> Any:
    """A reader of at least these fields; of all, if the list is empty."""
    stored.seek(0)
    is_file = stored.read(len(FILE_MAGIC)) == FILE_MAGIC
    stored.seek(0)
    if is_file and isinstance(stored, pa.BufferReader):
        fields = []  # to leave fields out, Arrow would copy the others from the mapped file
    options = pa.ipc.IpcReadOptions(included_fields=fields, use_threads=False)
    return (pa.ipc.open_file if is_file else pa.ipc.open_stream)(stored, options=options)


def _batches(ipc: Any, first: int) -> Iterator[pa.RecordBatch]:
    if isinstance(ipc, pa.ipc.RecordBatchFileReader):
        return map(ipc.get_batch, range(first, ipc.num_record_batches))
    return islice(ipc, first, None)


def _copies(batch: pa.RecordBatch) -> Iterator[Batch]:
    """Checked copies: Arrow trusts a file's offsets, and a slice would keep the whole batch alive."""
    done = 0
    try:
        batch.validate()
        for start in range(0, batch.num_rows, BATCH_ROWS):
            window = batch.slice(start, BATCH_ROWS)
            if window.schema != pa.schema(map(without_views, window.schema)):
                window.validate(full=True)  # `slices` will follow its views
            for piece in slices(pa.Table.from_batches([window])):
                piece.validate(full=True)
                yield Batch(pa.Table.from_batches([pa.concat_batches(piece.to_batches())]))
                done += piece.num_rows
    except (pa.ArrowInvalid, pa.ArrowIndexError) as error:
        yield from unreadable(batch.num_rows - done, f"the record batch is corrupt: {error}")

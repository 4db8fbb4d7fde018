"""A part's rows while it is sealed: in memory if they fit in the budget, and otherwise in a scratch file."""

import mmap
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import numpy as np
import pyarrow as pa

from omni_batch.errors import RunError
from omni_batch.io.budget import Account
from omni_batch.store.tables import BATCH_BYTES, spans_within, take_rows

# Beside the rows there are the encoded file, in a buffer that grows by doubling, and a store client's copy.
COPIES = 4


class Spool:
    """Takes tables in any order, and then gives chosen rows back in slices of bounded size."""

    def __init__(self, account: Account, cleanup: ExitStack) -> None:
        self.schema: pa.Schema = None  # of the first table, to which the others are cast
        # Encoding a slice of nested lists takes several times its size.
        self.slice_bytes = min(BATCH_BYTES, account.limit // COPIES // 2)
        self._account, self._cleanup = account, cleanup
        self._batches: list[pa.RecordBatch] = []
        self._row_bytes: list[np.ndarray] = []  # as far as is known: the mean of each batch
        self._num_rows = self._held = 0
        self._path = ""
        self._file: pa.RecordBatchStreamWriter | None = None
        self._mapped: mmap.mmap | None = None
        cleanup.callback(self._hold, 0)

    def add(self, table: pa.Table) -> np.ndarray:
        """Returns the places of its rows."""
        self.schema = self.schema or table.schema
        if table.schema != self.schema:  # from Parquet, a part differs in units of time
            table = table.select(self.schema.names).cast(self.schema)
        for batch in filter(len, table.to_batches()):
            size = batch.nbytes
            self._row_bytes.append(np.full(len(batch), size / len(batch)))
            if not self._file and self._held + COPIES * size > self._account.limit:
                self._move_to_file()
            if self._file:
                self._file.write_batch(batch)
            else:
                self._batches.append(batch)
                self._hold(self._held + COPIES * size)
        self._num_rows += len(table)
        return np.arange(self._num_rows - len(table), self._num_rows)

    def take(self, places: np.ndarray) -> Iterator[pa.Table]:
        """The slices share their dictionaries. Nothing is added after this."""
        batches = self._from_file() if self._file else self._batches
        batches = pa.Table.from_batches(batches, self.schema).unify_dictionaries().to_batches()
        starts = np.cumsum([0, *map(len, batches)])
        for span in spans_within(np.concatenate(self._row_bytes)[places], self.slice_bytes):
            yield from self._gathered(batches, starts, places[span])

    def scratch_if_large(self) -> str | None:
        """A file for the encoded part, if its rows did not fit in memory."""
        return self._scratch() if self._file else None

    def _gathered(
        self, batches: list[pa.RecordBatch], starts: np.ndarray, places: np.ndarray
    ) -> Iterator[pa.Table]:
        # Arrow's own `take` joins a column's chunks first, which copies them all and fails past 2 GB.
        ascending = np.sort(places)
        numbers, firsts = np.unique(np.searchsorted(starts, ascending, "right") - 1, return_index=True)
        extents = []
        for number, group in zip(numbers, np.split(ascending, firsts[1:]), strict=True):
            extents.append(take_rows(pa.table(batches[number]), group - starts[number]))
            self._unload()
        taken = pa.concat_tables(extents)
        if len(places) == 1 or taken.nbytes <= 2 * BATCH_BYTES:
            yield take_rows(taken, np.searchsorted(ascending, places)).combine_chunks()
            return
        del taken, extents
        for half in np.array_split(places, 2):
            yield from self._gathered(batches, starts, half)

    def _move_to_file(self) -> None:
        self._path = self._scratch()
        self._file = pa.ipc.new_stream(self._cleanup.enter_context(pa.OSFile(self._path, "wb")), self.schema)
        for batch in self._batches:
            self._file.write_batch(batch)
        self._batches = []
        self._hold(self._account.limit)  # for the slices

    def _from_file(self) -> Iterator[pa.RecordBatch]:
        assert self._file is not None
        self._file.close()
        with open(self._path, "rb") as file:
            self._mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        for batch in pa.ipc.open_stream(pa.py_buffer(self._mapped)):
            yield batch
            self._unload()

    def _unload(self) -> None:
        """Drop the mapped pages from this process's resident memory. They are paged in again on demand."""
        if self._mapped is not None:
            self._mapped.madvise(mmap.MADV_DONTNEED)

    def _scratch(self) -> str:
        """The file has no name in its folder, so not even a killed runner leaves it behind."""
        file = self._cleanup.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        return f"/proc/self/fd/{file.fileno()}"

    def _hold(self, size: int) -> None:
        self._account.release(self._held)
        self._account.charge(size)
        self._held = size


@contextmanager
def open_spool(account: Account) -> Iterator[Spool]:
    try:
        with ExitStack() as cleanup:
            yield Spool(account, cleanup)
    except FileNotFoundError:  # a segment: another runner has sealed these rows
        raise
    except OSError as error:
        raise RunError(
            f"cannot write a scratch file in {tempfile.gettempdir()}, to seal a large part: {error}. "
            "Free some space, set TMPDIR or raise run.window_mb, and the same command resumes the job."
        ) from None

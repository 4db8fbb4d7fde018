"""Takes finished rows in any order. One thread journals them and another seals, so neither waits."""

import logging
import queue
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError
from contextlib import suppress
from types import TracebackType
from typing import Self

import numpy as np
import pyarrow as pa

from omni_batch.arrow.types import table_without_views
from omni_batch.errors import RunError
from omni_batch.io.budget import Budget
from omni_batch.store.layout import overlap
from omni_batch.store.lease import leases
from omni_batch.store.sealing import Cancelled, Sealer
from omni_batch.store.stage import Extent, Store
from omni_batch.store.tables import LARGE_ROW_BYTES, indices, take_rows, within

FLUSH_INTERVAL_S = 1.0
# Rows that finish in more parts than this at once are flushed less often.
FILES_AN_INTERVAL = 64
FLUSH_BYTES = 32 << 20
# However large the budget: rows that are not yet durable are computed again after a crash.
MAX_UNWRITTEN_BYTES = 256 << 20
# Rows on their way to the journal are joined, split by part and encoded, and a store's client may copy them.
_COPIES = 4
COMPACT_EVERY = 32  # segments of one part
# Together well within the 10 s that a signal allows, even if storage does not answer.
_LAST_FLUSH_TIMEOUT_S = 5.0
_CANCEL_TIMEOUT_S = 1.5

log = logging.getLogger(__name__)


class Writer:
    def __init__(self, store: Store, rows: range, retry_errors: bool, budget: Budget, stop: int = 0) -> None:
        """Rows past `rows`, up to `stop`, are journalled too, but sealed by their lease's holder."""
        self.rows = rows
        self._accepted = range(rows.start, max(rows.stop, stop))
        self.retry_errors = retry_errors
        self.is_open = False
        self._store = store
        self._account = budget.unwritten
        self._sealer = Sealer(store, rows, budget.sealing)
        # A good size for `add`: one such table can be made while another is written.
        self.table_bytes = min(FLUSH_BYTES, self._account.limit // _COPIES // 2)
        self._pieces: list[Extent] = []
        self._starts = np.zeros(0, np.int64)
        self._changed = threading.Condition()  # guards the seven below
        self._missing: dict[int, np.ndarray] = {}  # by extent, for those in progress
        self._finished: set[int] = set()
        self._buffer: list[pa.Table] = []
        self._unwritten_bytes = 0
        self._hurry = False
        self._closing = False
        self._failure: BaseException | None = None
        self._segment_counts: Counter[int] = Counter()
        self._chores: queue.SimpleQueue[tuple[Callable[[range], None], range] | None] = queue.SimpleQueue()
        self._journalling = threading.Thread(target=self._guarded, args=[self._journal], daemon=True)
        self._sealing = threading.Thread(target=self._guarded, args=[self._do_chores], daemon=True)

    def __enter__(self) -> Self:
        self._sealer.settle(self.rows)
        self._pieces = self._store.extents(self.rows) + self._store.extents(self._accepted[len(self.rows) :])
        self._starts = np.array([extent.rows.start for extent in self._pieces], np.int64)
        self._segment_counts.update({n: len(p.segments) for n, p in enumerate(self._pieces) if p.segments})
        self._journalling.start()
        self._sealing.start()
        self.is_open = True
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        self.is_open = False
        with self._changed:
            self._closing = True
            self._changed.notify_all()
        try:
            if error is None:
                self._journalling.join()
                self._chores.put(None)
                self._sealing.join()
                self._raise_failure()
                self._sealer.settle(self.rows)
        finally:
            self._sealer.cancelled.set()
            self._chores.put(None)
            self._journalling.join(_LAST_FLUSH_TIMEOUT_S)
            self._sealing.join(_CANCEL_TIMEOUT_S)
            if self._unwritten_bytes:
                log.warning("The last finished rows could not be saved; the next run computes them again.")

    def add(self, table: pa.Table) -> None:
        """Hand over `INDEX` and the output columns, in any order but with all samples of a row together."""
        index = indices(table)
        if not len(index):
            return
        if int(index.min()) not in self._accepted or int(index.max()) not in self._accepted:
            raise ValueError(f"rows {index.min()} to {index.max()} are not all within {self._accepted}.")
        own = np.sort(index[index < self.rows.stop])
        places = {n: own[span] - self._starts[n] for n, span in self._by_piece(own).items()}
        masks = {n: self._mask(n) for n in places}
        size = table.nbytes
        self._wait_for_room(size)
        with self._changed:
            self._changed.wait_for(lambda: self._failure or self._unwritten_bytes < MAX_UNWRITTEN_BYTES)
            self._raise_failure()
            self._buffer.append(table)
            self._unwritten_bytes += size
            for number, mask in masks.items():
                if number not in self._finished:
                    self._missing.setdefault(number, mask)[places[number]] = False
            if self._flush_is_due():
                self._changed.notify_all()

    def cancel_sealing(self) -> None:
        """May be called while another thread closes this writer. The next runner finishes the seal."""
        self._sealer.cancelled.set()

    def pending(self, rows: range) -> Iterator[np.ndarray]:
        """As `Ledger.pending`, less the rows that this writer was given, good or bad, written or not."""
        for number, extent in enumerate(self._pieces):
            if overlap(extent.rows, rows):
                index = np.flatnonzero(self._mask(number)) + extent.rows.start
                if len(index := index[(index >= rows.start) & (index < rows.stop)]):
                    yield index

    def _wait_for_room(self, size: int) -> None:
        if not self._account.try_take(_COPIES * size):
            with self._changed:
                self._hurry = True
                self._changed.notify_all()
            with suppress(CancelledError):  # a thread has failed, and `add` says why
                self._account.take(_COPIES * size)

    def _mask(self, number: int) -> np.ndarray:
        extent = self._pieces[number]
        with self._changed:
            if number in self._finished:
                return np.zeros(len(extent.rows), bool)
            if number in self._missing:
                return self._missing[number]
        mask = self._store.missing(extent, self.retry_errors)
        if mask.any() and (extent.part or extent.segments):  # kept, so that `add` need not read storage
            with self._changed:
                return self._missing.setdefault(number, mask)
        return mask

    def _by_piece(self, ascending: np.ndarray) -> dict[int, slice]:
        cuts = np.append(np.searchsorted(ascending, self._starts), len(ascending))
        return {n: slice(*cuts[n : n + 2].tolist()) for n in np.flatnonzero(np.diff(cuts)).tolist()}

    def _journal(self) -> None:
        closing, interval_s = False, FLUSH_INTERVAL_S
        while not closing:
            with self._changed:
                self._changed.wait_for(self._flush_is_due, interval_s)
                tables, self._buffer = self._buffer, []
                closing, size, self._hurry = self._closing, self._unwritten_bytes, False
                for number in [number for number, mask in self._missing.items() if not mask.any()]:
                    self._finished.add(number)
                    del self._missing[number]
            if tables:
                files = self._write(table_without_views(pa.concat_tables(tables)))
                interval_s = FLUSH_INTERVAL_S * max(files / FILES_AN_INTERVAL, 1)
                tables.clear()
                self._account.release(_COPIES * size)
                with self._changed:
                    self._unwritten_bytes -= size
                    self._changed.notify_all()

    def _flush_is_due(self) -> bool:
        return self._closing or self._hurry or self._unwritten_bytes >= self.table_bytes

    def _write(self, table: pa.Table) -> int:
        """Returns the number of segments."""
        index = indices(table)
        order = np.argsort(index, kind="stable")
        places = {n: np.sort(order[span]) for n, span in self._by_piece(index[order]).items()}
        if len(places) == 1:
            segments = [table]
        elif table.nbytes <= 4 * FLUSH_BYTES:
            if table.nbytes < LARGE_ROW_BYTES * len(table):
                table = table.combine_chunks()  # or each `take` would
            segments = [take_rows(table, each) for each in places.values()]
        else:  # `take` joins the chunks, which fails past 2 GB
            segments = [within(table, self._pieces[n].rows) for n in places]
        self._store.journal.append(segments)
        for number in places:
            span = self._pieces[number].rows
            self._segment_counts[number] += 1
            if number in self._finished:
                del self._segment_counts[number]
                self._chores.put((self._seal, span))
            elif self._segment_counts[number] >= COMPACT_EVERY:
                del self._segment_counts[number]
                self._chores.put((self._compact, span))
        return len(segments)

    def _compact(self, rows: range) -> None:
        """Skip rows leased to another runner, whose listing could miss both the old and the new segments."""
        if rows.start in self.rows or not leases(self._store.folder, rows):
            self._sealer.compact(rows)

    def _do_chores(self) -> None:
        with suppress(Cancelled):
            while (chore := self._chores.get()) and not self._sealer.cancelled.is_set():
                do, rows = chore
                do(rows)

    def _seal(self, rows: range) -> None:
        if not self._sealer.settle(rows):
            raise RunError(
                f"some of rows {rows.start} to {rows.stop - 1} were deleted from the journal in "
                f"{self._store.folder} by something else. The same command computes them again."
            )

    def _guarded(self, work: Callable[[], None]) -> None:
        try:
            work()
        except BaseException as error:  # raised again in the caller's thread
            with self._changed:
                self._failure = self._failure or error
                self._changed.notify_all()
            self._account.close()

    def _raise_failure(self) -> None:
        if self._failure:
            raise self._failure

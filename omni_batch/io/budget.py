"""The runner's memory budget: each step counts its buffered bytes, and a full one blocks its input."""

import ctypes
import threading
from collections import deque
from concurrent.futures import CancelledError
from typing import Self

import pyarrow as pa

from omni_batch.config import RunConfig
from omni_batch.hardware import granted_memory_bytes

# The options of glibc's `mallopt`.
_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3


class Account:
    """The bytes that wait at one step of the pipeline. Thread-safe.

    New bytes fit if they are within this step's limit, and within the combined limits of it and later steps.
    Any amount fits if the account holds only the caller's `own` bytes. So no row is ever too large,
    and steps cannot deadlock.
    """

    def __init__(self, limit: int, then: Self | None = None) -> None:
        self.limit = limit
        self.held = 0
        self._onward: list[Account] = [self, *(then._onward if then else ())]
        self._changed: threading.Condition = then._changed if then else threading.Condition()
        self._queue: deque[object] = deque()
        self._closed = False

    def take(self, size: int, own: int = 0) -> None:
        """Wait for room, in order of arrival. Of several threads that share an account, none may wait here
        while it holds bytes of its own. Raises `CancelledError` once the account is closed."""
        with self._changed:
            self._queue.append(turn := object())
            try:
                self._changed.wait_for(
                    lambda: self._closed or (self._queue[0] is turn and self._fits(size, own))
                )
            finally:
                self._queue.remove(turn)
                self._changed.notify_all()
            if self._closed:
                raise CancelledError
            self.charge(size)

    def try_take(self, size: int, own: int = 0) -> bool:
        with self._changed:
            if fits := self._fits(size, own):
                self.charge(size)
            return fits

    def charge(self, size: int) -> None:
        """Count bytes that are in memory already, whether or not they fit."""
        with self._changed:
            self.held += size

    def release(self, size: int) -> None:
        with self._changed:
            self.held -= size
            self._changed.notify_all()

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify_all()

    def _fits(self, size: int, own: int) -> bool:
        room = min(self.limit - self.held, sum(each.limit - each.held for each in self._onward))
        return size <= room or self.held <= own


class Budget:
    """`run.lookahead_mb` covers rows read ahead, and `run.window_mb` their media, requests and results.

    Each step has a share of its own, so that a fast one cannot crowd out the engine's requests.
    """

    def __init__(self, run: RunConfig, sharers: int = 1) -> None:
        _return_large_blocks()
        window = window_bytes(run, sharers)
        self.sealing = Account(window // 4)
        self.unwritten = Account(window // 8, then=self.sealing)
        self.in_flight = Account(window // 2, then=self.unwritten)  # requests, with their expected results
        self.fetched = Account(window // 8, then=self.in_flight)
        self.lookahead = Account(run.lookahead_mb << 20, then=self.fetched)


def window_bytes(run: RunConfig, sharers: int = 1) -> int:
    """`sharers` is the number of runners on this machine."""
    return run.window_mb << 20 if run.window_mb else granted_memory_bytes() // sharers // 4


def _return_large_blocks() -> None:
    """Left to itself, glibc keeps freed blocks of up to 32 MB for each thread, far past any budget. Arrow's
    own allocator keeps another 100 MB or so."""
    pa.set_memory_pool(pa.system_memory_pool())
    libc = ctypes.CDLL(None)
    libc.mallopt(_MMAP_THRESHOLD, 1 << 20)
    libc.mallopt(_TRIM_THRESHOLD, 2 << 20)

"""A survey's scratch file: a key for every row, and sorted runs of the rows to be pulled forward."""

import errno
import mmap
import os
import shutil
import tempfile
from contextlib import suppress
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from omni_batch.hardware import granted_memory_bytes
from omni_batch.pipeline.keys import KEY_BYTES
from omni_batch.store.tables import INDEX, from_stream, indices, to_stream

# The file stops growing once this share of the space that was free is gone, whoever took it.
SHARE_OF_DISK = 1 / 2
# Where TMPDIR is in memory.
SHARE_OF_MEMORY = 1 / 16
_ALIGNMENT = 64


class Run(NamedTuple):
    """Rows in the order of their keys. The arrays lie in the file."""

    rows: range  # from the first to the last in the source
    high: np.ndarray
    low: np.ndarray
    indices: np.ndarray
    table: pa.Table


class Spill:
    """One thread writes, and others read what it has written. Raises `OSError` when there is no more room.

    The file has no name, so not even a killed runner leaves it behind.
    """

    def __init__(self, rows: range) -> None:
        self.runs: list[Run] = []
        self.row_bytes = 1.0  # on average, in the run that has the largest
        self._rows, self._folder = rows, tempfile.gettempdir()
        free = shutil.disk_usage(self._folder).free
        self._room = int(free * SHARE_OF_DISK)
        if _is_in_memory(self._folder):
            self._room = min(self._room, int(granted_memory_bytes() * SHARE_OF_MEMORY))
        self._least_free = free - int(free * SHARE_OF_DISK)
        self._end = KEY_BYTES * len(rows)
        self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        self._file.truncate(self._end + self._room)  # a hole, which takes no space
        self._mapped = mmap.mmap(self._file.fileno(), 0, access=mmap.ACCESS_READ)
        self._keys = np.frombuffer(self._mapped, np.uint64, 2 * len(rows)).reshape(-1, 2)

    def write_keys(self, index: np.ndarray, keys: np.ndarray) -> None:
        span = np.zeros((index[-1] - index[0] + 1, 2), np.uint64)
        span[index - index[0]] = keys
        self._write(span, KEY_BYTES * int(index[0] - self._rows.start))

    def keys(self, index: np.ndarray) -> np.ndarray:
        return np.asarray(self._keys[index - self._rows.start])

    def add_run(self, table: pa.Table, keys: np.ndarray) -> None:
        index = indices(table)
        order = pc.sort_indices(pa.array(keys[:, 0])).to_numpy()  # stable, so a key's rows stay in order
        sink = pa.BufferOutputStream()
        to_stream(table.take(order), sink)
        rows = self._append(sink.getvalue())
        high, low = (np.frombuffer(self._append(keys[order, half]), np.uint64) for half in (0, 1))
        stored = from_stream(rows)
        self.row_bytes = max(self.row_bytes, len(rows) / len(table))
        span = range(int(index[0]), int(index[-1]) + 1)
        self.runs.append(Run(span, high, low, stored[INDEX].to_numpy(), stored))
        self.unload()

    def unload(self) -> None:
        """Pages that have been read leave this process, and come back if they are read again."""
        self._mapped.madvise(mmap.MADV_DONTNEED)

    def end_writing(self) -> None:
        """The space is given back once the runs are let go of too."""
        self._file.close()

    def _append(self, data: np.ndarray | pa.Buffer) -> memoryview:
        start = -(-self._end // _ALIGNMENT) * _ALIGNMENT
        self._end = start + self._write(data, start)
        return memoryview(self._mapped)[start : self._end]

    def _write(self, data: np.ndarray | pa.Buffer, offset: int) -> int:
        view = memoryview(data).cast("B")  # type: ignore[arg-type]
        self._room -= len(view) + _ALIGNMENT
        has_room = self._room >= 0 and shutil.disk_usage(self._folder).free - len(view) >= self._least_free
        if not has_room or os.pwrite(self._file.fileno(), view, offset) < len(view):
            raise OSError(errno.ENOSPC, f"its share of {self._folder} is full; TMPDIR names another folder")
        return len(view)


def _is_in_memory(folder: str) -> bool:
    device = os.stat(folder).st_dev
    with suppress(OSError), open("/proc/self/mountinfo") as mounts:
        own = (line for line in mounts if line.split()[2] == f"{os.major(device)}:{os.minor(device)}")
        return any(" - tmpfs " in line or " - ramfs " in line for line in own)
    return False

"""Objects over a Unix socket between two of our own processes."""

import copyreg
import io
import pickle
import socket
import struct
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

_MIN_BYTES_APART = 64 << 10  # a smaller array is cheaper to copy than a system call is


class Channel:
    """Large arrays are sent out of band, each in one system call that releases the GIL.

    `multiprocessing` would copy them twice more, and take the GIL from the engine every 64 KB.
    """

    def __init__(
        self, end: socket.socket, reducers: Mapping[type, Callable[[Any], Any]] | None = None
    ) -> None:
        self._socket = end
        self._reducers = {**copyreg.dispatch_table, **(reducers or {})}

    def send(self, message: Any) -> None:
        stream = io.BytesIO()
        buffers: list[pickle.PickleBuffer] = []

        def is_in_band(buffer: pickle.PickleBuffer) -> bool:
            if is_large := buffer.raw().nbytes >= _MIN_BYTES_APART:
                buffers.append(buffer)
            return not is_large

        pickler = pickle.Pickler(stream, protocol=5, buffer_callback=is_in_band)
        pickler.dispatch_table = self._reducers
        pickler.dump(message)
        parts = [stream.getbuffer(), *(buffer.raw() for buffer in buffers)]
        header = struct.pack(f"{1 + len(parts)}Q", len(parts), *map(len, parts))
        for part in (memoryview(header), *parts):
            self._socket.sendall(part, socket.MSG_NOSIGNAL)

    def receive(self) -> Any:
        """Raises ConnectionError once the other process is gone."""
        (count,) = struct.unpack("Q", self._read(8))
        sizes = struct.unpack(f"{count}Q", self._read(8 * count))
        pickled, *buffers = map(self._read, sizes)
        return pickle.loads(pickled, buffers=buffers)

    def close(self) -> None:
        self._socket.close()

    def _read(self, size: int) -> memoryview:
        whole = rest = np.empty(size, np.uint8).data
        while rest:
            count = self._socket.recv_into(rest, 0, socket.MSG_WAITALL)
            if not count:
                raise ConnectionError("the other process is gone")
            rest = rest[count:]
        return whole

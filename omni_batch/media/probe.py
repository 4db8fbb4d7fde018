"""Counting a file's pages or seconds in a child process, since a broken file can crash or hang its parser."""

import os
import socket
import sys
import threading
from subprocess import DEVNULL, Popen
from typing import Any

from omni_batch.config import Limits
from omni_batch.errors import RowError
from omni_batch.io.channel import Channel
from omni_batch.io.child import start_child
from omni_batch.records import Media


class Probe:
    """The child starts when it is first needed, and ends when this is collected or its process ends."""

    def __init__(self, limits: Limits, timeout_s: float) -> None:
        self._limits, self._timeout_s = limits, min(timeout_s, threading.TIMEOUT_MAX)
        self._child: tuple[Popen[Any], Channel] | None = None

    def length(self, media: Media) -> float:
        """An image's pages, or a recording's seconds."""
        if self._child is None:
            process, (channel,) = start_child(__name__, [], 1, os.environ, stdout=DEVNULL)
            channel.receive()  # a child that cannot start is no fault of the row's
            self._child = process, channel
        process, channel = self._child
        timer = threading.Timer(self._timeout_s, process.kill)
        timer.daemon = True
        timer.start()
        try:
            channel.send((media, self._limits))
            answer = channel.receive()
        except OSError:
            self.close()
            raise RowError(
                "decode", "the file crashed its reader, or hung it for run.stall_timeout_s."
            ) from None
        finally:
            timer.cancel()
        if isinstance(answer, RowError):
            raise answer
        return float(answer)

    def close(self) -> None:
        if self._child:
            (process, channel), self._child = self._child, None
            process.kill()
            process.wait()
            channel.close()

    __del__ = close


def main() -> None:
    from omni_batch.media.decode import length_of

    channel = Channel(socket.socket(fileno=int(sys.argv[1])))
    answer: float | RowError | None = None
    try:
        while True:
            channel.send(answer)
            try:
                answer = length_of(*channel.receive())
            except RowError as error:
                answer = error
    except ConnectionError:
        pass


if __name__ == "__main__":
    main()

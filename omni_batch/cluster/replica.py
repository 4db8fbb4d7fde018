"""A replica: a process with one engine, which does the units of work that it is sent."""

import os
import queue
import threading
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Protocol

from omni_batch.cluster.devices import Share, replica_environment
from omni_batch.io.child import fatal_signal, start_child, wait_briefly
from omni_batch.runner.open_units import Unit

BEAT_S = 1.0


@dataclass(frozen=True)
class Start:
    """The first message to a replica."""

    plan: bytes  # pickled once for all replicas
    rows: int  # about how many each replica will compute
    folder: str  # that relative paths start from


@dataclass(frozen=True)
class Beat:
    """A replica's heartbeat. The first says that it is ready for a unit."""

    counts: dict[str, float] = field(default_factory=dict)
    loaded: bool = False
    ended: range | None = None  # the rows of a unit that it has committed
    asks: bool = False  # it wants another unit, and blocks until it is sent one or None
    is_idle: bool = False  # it has become idle, and has released any unfinished unit
    error: Exception | None = None  # that left it idle


class ReplicaLost(Exception):
    """Its process or its node is gone."""


class Replica(Protocol):
    """No method waits for the replica, so a frozen one cannot freeze the job."""

    def send(self, unit: Unit | None) -> None: ...

    def beats(self) -> list[Beat]:
        """What has come in. Raises `ReplicaLost` once nothing more will."""

    def stop(self) -> None:
        """Ask it to commit its rows and end."""

    def kill(self) -> None: ...


class ReplicaProcess:
    def __init__(self, start: Start, share: Share) -> None:
        self._process, (self._channel,) = start_child(
            "omni_batch.cluster.serve",
            [],
            1,
            replica_environment(share),
            cwd=start.folder if os.path.isdir(start.folder) else None,
        )
        if share.pinned:
            os.sched_setaffinity(self._process.pid, share.pinned)
        self._beats: queue.SimpleQueue[Beat | None] = queue.SimpleQueue()
        threading.Thread(target=self._listen, args=(start, share), daemon=True).start()

    def send(self, unit: Unit | None) -> None:
        """A unit can be too large for the socket's buffer. Each is answered before the next is sent."""
        threading.Thread(target=self._send, args=[unit], daemon=True).start()

    def beats(self, timeout_s: float = 0) -> list[Beat]:
        beats: list[Beat] = []
        with suppress(queue.Empty):
            while beat := self._beats.get(timeout=0 if beats else timeout_s):
                beats.append(beat)
            self._beats.put(None)
            if not beats:
                raise ReplicaLost(self._cause_of_death())
        return beats

    def stop(self) -> None:
        self._process.terminate()

    def kill(self) -> None:
        self._process.kill()
        wait_briefly(self._process)
        self._channel.close()

    def _send(self, unit: Unit | None) -> None:
        with suppress(OSError):  # `beats` reports the loss
            self._channel.send(unit)

    def _cause_of_death(self) -> str:
        name = fatal_signal(self._process)
        return f"was killed by {name}" if name else f"ended with status {self._process.returncode or 0}"

    def _listen(self, start: Start, share: Share) -> None:
        try:
            self._channel.send((start, share))
            while True:
                self._beats.put(self._channel.receive())
        except OSError:
            self._beats.put(None)

"""Locks on ranges of rows, kept by a heartbeat so that a dead runner's lock lapses."""

import json
import os
import random
import socket
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

from omni_batch.errors import JobError, RunError
from omni_batch.io.folder import TEMPORARY, Folder
from omni_batch.store.layout import EVERY_ROW, LEASES, overlap, parse_span, span_name

HEARTBEAT_S = 3.0
LAPSE_S = 15.0
_RELEASE_TIMEOUT_S = 2.0
_MAX_LEASE_BYTES = 1 << 20


class Busy(JobError):
    """A live runner holds some of the rows."""


@dataclass(frozen=True)
class Holder:
    """A lease as others see it."""

    name: str
    rows: range
    host: str
    pid: int
    heartbeat: float  # Unix time
    age_s: float
    is_running: bool | None  # None unless the process is on this machine
    status: dict[str, Any]

    @property
    def live(self) -> bool:
        return self.is_running is not False and self.age_s < LAPSE_S


class Lease:
    def __init__(self, folder: Folder, rows: range) -> None:
        self.rows = rows
        self._folder = folder
        self._name = f"{LEASES}/{span_name(rows)}.{uuid.uuid4().hex}.json"
        self._status: dict[str, Any] = {}
        self._renewed = 0.0
        self._lost = False
        self._renewing = threading.Lock()
        self._released = threading.Event()

    def report(self, status: dict[str, Any]) -> None:
        """Publish JSON-able progress with the next heartbeat."""
        self._status = json.loads(json.dumps(status))

    def check(self) -> None:
        """Raise `RunError` if another runner has taken over. Free unless a heartbeat is late."""
        if self._is_late():
            self._renew()
        if self._lost:
            raise RunError(
                f"this runner gave no sign of life for {LAPSE_S:.0f} s or its lock was deleted, and rows "
                f"{self.rows.start} to {self.rows.stop - 1} of {self._folder} are no longer its own."
            )

    @contextmanager
    def held(self) -> Iterator[None]:
        self._acquire()
        heart = threading.Thread(target=self._beat, daemon=True)
        heart.start()
        try:
            yield
        finally:
            self._released.set()
            heart.join(_RELEASE_TIMEOUT_S)

    def _acquire(self) -> None:
        """Write the lease, then list: of two racing runners, at least one sees the other and backs off."""
        while True:
            self._outlast_rivals()
            self._publish()
            if not self._rivals():
                return
            self._folder.delete([self._name])
            time.sleep(random.uniform(0.01, 0.3))

    def _rivals(self) -> list[Holder]:
        return [holder for holder in leases(self._folder, self.rows) if holder.name != self._name]

    def _outlast_rivals(self) -> None:
        """Remove lapsed leases. One from another machine is watched until it either beats or lapses."""
        first_seen: dict[str, tuple[float, float]] = {}
        while rivals := self._rivals():
            lapsed = []
            for rival in rivals:
                heartbeat, since = first_seen.setdefault(rival.name, (rival.heartbeat, time.monotonic()))
                has_beaten = rival.heartbeat != heartbeat
                # The time spent watching bounds the wait where the other machine's clock is ahead.
                if not rival.live or (not has_beaten and time.monotonic() - since > LAPSE_S):
                    lapsed.append(rival.name)
                elif rival.rows == EVERY_ROW:  # the folder is being cleared, which ends by itself
                    if has_beaten:
                        del first_seen[rival.name]
                elif rival.is_running or has_beaten:
                    raise Busy(
                        f"output.path: process {rival.pid} on {rival.host} is working on rows "
                        f"{rival.rows.start} to {rival.rows.stop - 1} of {self._folder}. "
                        "Let it end, or stop it."
                    )
            self._folder.delete(lapsed)
            if len(lapsed) < len(rivals):
                time.sleep(HEARTBEAT_S / 10)

    def _publish(self) -> None:
        now = time.time()
        process = {"pid": os.getpid(), "started": psutil.Process().create_time(), "machine": _machine()}
        record = {**process, "host": socket.gethostname(), "heartbeat": now, "status": self._status}
        self._folder.write(self._name, json.dumps(record).encode())
        self._renewed = now

    def _is_late(self) -> bool:
        # By the wall clock, which also runs while the machine is suspended.
        return time.time() - self._renewed > LAPSE_S * 2 / 3

    def _renew(self) -> None:
        with self._renewing:
            if self._lost or self._released.is_set():
                return
            previous = self._renewed
            try:
                self._folder.read(self._name)
            except FileNotFoundError:
                self._lost = True
                return
            self._publish()
            # After a pause, a successor may have deleted the file between that read and that write.
            if time.time() - previous > LAPSE_S * 2 / 3 and self._rivals():
                self._lost = True
                self._folder.delete([self._name])

    def _beat(self) -> None:
        while not self._released.wait(HEARTBEAT_S):
            with suppress(RunError):  # `check` raises it, if the outage lasts
                self._renew()
        with self._renewing, suppress(RunError):
            self._folder.delete([self._name])


class _Fence(list[Lease]):
    """The leases that this process holds in a folder. A replica may hold several at once."""

    def __call__(self) -> None:
        for held in self.copy():
            held.check()


@contextmanager
def lease(folder: Folder, rows: range, verify: Callable[[], None]) -> Iterator[Lease]:
    """Hold `rows`, or raise `JobError` if a live runner holds any of them. Losing them stops all commits.

    `verify` is called first thing, while no other job can take the folder.
    """
    held = Lease(folder, rows)
    with held.held():
        verify()
        if len(folder.sizes(LEASES)) == 1:  # so nobody is writing these, and a killed runner left them
            folder.delete([f"{TEMPORARY}/{name}" for name in folder.sizes(TEMPORARY)])
        fence = folder.fence = folder.fence if isinstance(folder.fence, _Fence) else _Fence()
        fence.append(held)
        try:
            yield held
        finally:
            fence.remove(held)


def leases(folder: Folder, rows: range = EVERY_ROW) -> list[Holder]:
    """The leases on any of `rows`, live or not, in order."""
    while True:
        names = [f"{LEASES}/{name}" for name in folder.sizes(LEASES) if overlap(parse_span(name), rows)]
        with suppress(FileNotFoundError):  # released since the listing
            files = folder.read_many(dict.fromkeys(names, _MAX_LEASE_BYTES))
            return [_holder(name, json.loads(file)) for name, file in zip(names, files, strict=True)]


def _holder(name: str, record: dict[str, Any]) -> Holder:
    return Holder(
        name=name,
        rows=parse_span(name.rpartition("/")[2]),
        host=record["host"],
        pid=record["pid"],
        heartbeat=record["heartbeat"],
        age_s=max(0.0, time.time() - record["heartbeat"]),
        is_running=_is_running(record["pid"], record["started"]) if record["machine"] == _machine() else None,
        status=record["status"],
    )


def _is_running(pid: int, started: float) -> bool | None:
    try:
        process = psutil.Process(pid)
        # The start time tells a reused pid; it shifts a little when the clock is adjusted.
        return process.status() != psutil.STATUS_ZOMBIE and abs(process.create_time() - started) < 2
    except psutil.NoSuchProcess:
        return False
    except psutil.AccessDenied:
        return None


def _machine() -> str:
    """Equal for processes that see the same pids. Containers can share a host name and not their pids."""
    try:
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip() + os.readlink("/proc/self/ns/pid")
    except OSError:
        return socket.gethostname()

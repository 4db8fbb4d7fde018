"""Inside a replica: run units through one loop and one engine, taking the next while the last drains."""

import os
import pickle
import queue
import signal
import socket
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, redirect_stderr, suppress
from typing import Any, NoReturn, Protocol, TextIO, cast

from omni_batch.cluster.replica import BEAT_S, Beat
from omni_batch.errors import JobError, RunError, Stopped
from omni_batch.io.channel import Channel
from omni_batch.plan import Plan
from omni_batch.runner.log import Log
from omni_batch.runner.open_units import HeldUnits, Unit
from omni_batch.runner.rows import holding, pointing_to
from omni_batch.runner.shared_meter import SharedMeter
from omni_batch.runner.stage import run_stage
from omni_batch.runner.workers import Workers, keep_engine, workers
from omni_batch.secrets import redacting
from omni_batch.signals import stoppable
from omni_batch.store.lease import Busy
from omni_batch.terminal import best_effort_output


class Parent(Protocol):
    units: queue.SimpleQueue[Unit | None]

    def tell(self, **news: Any) -> None:
        """Send a `Beat` with these fields."""


class _ParentProcess:
    """The link to the parent process. This process exits when the parent does."""

    def __init__(self, channel: Channel, meter: SharedMeter) -> None:
        self.units: queue.SimpleQueue[Unit | None] = queue.SimpleQueue()
        self._channel, self._meter = channel, meter
        self._sending = threading.Lock()
        for work in (self._listen, self._beat):
            threading.Thread(target=work, daemon=True).start()

    def tell(self, **news: Any) -> None:
        with self._sending, suppress(OSError):
            self._channel.send(Beat(self._meter.take(), self._meter.loaded, **news))

    def _beat(self) -> None:
        while True:
            loaded, due = self._meter.loaded, time.monotonic() + BEAT_S
            self.tell()
            # The parent times start-up by when it hears that an engine has loaded.
            while self._meter.loaded == loaded and time.monotonic() < due:
                time.sleep(BEAT_S / 20)

    def _listen(self) -> None:
        with suppress(OSError):
            while True:
                self.units.put(self._channel.receive())
        os._exit(1)  # which the worker's own guard notices in turn


def main() -> NoReturn:
    signal.signal(signal.SIGUSR2, signal.SIG_IGN)  # submitit's warning, which is for the parent to act on
    channel = Channel(socket.socket(fileno=int(sys.argv[1])))
    try:
        start, share = channel.receive()
    except OSError:
        os._exit(1)
    plan: Plan = pickle.loads(start.plan)
    meter = SharedMeter()
    parent = _ParentProcess(channel, meter)
    log = Log(plan, share.index)
    with (
        closing(log),
        redirect_stderr(cast(TextIO, log)),
        best_effort_output(),
        keep_engine(),
        workers() as pool,
    ):
        pool.sharers, pool.expected_rows = share.sharers, start.rows
        with suppress(Stopped), stoppable():
            serve(plan, parent, pool, meter, log)
        parent.tell()
    os._exit(75)


def serve(plan: Plan, parent: Parent, pool: Workers, meter: SharedMeter, log: Log) -> None:
    @contextmanager
    def ending(unit: Unit, lease: ExitStack) -> Iterator[Unit]:
        with lease:
            yield unit
        log.save()
        parent.tell(ended=unit.rows)

    def held_units(first: Unit) -> HeldUnits:
        unit: Unit | None = first
        while unit:
            lease = ExitStack()
            try:
                lease.enter_context(holding(plan, unit.rows, meter))
            except Busy:  # the holder may be a replica that was presumed dead but is still running
                return
            yield ending(unit, lease)
            parent.tell(asks=True)
            unit = parent.units.get()

    while unit := parent.units.get():
        error = _attempt(plan, unit.stage, held_units(unit), pool, meter, log)
        log.save()  # before the parent hears of an error, at which it may kill this process
        parent.tell(is_idle=True, error=error)


def _attempt(
    plan: Plan, number: int, units: HeldUnits, pool: Workers, meter: SharedMeter, log: Log
) -> Exception | None:
    try:
        with redacting(plan.job), pointing_to(log):
            run_stage(plan, number, units, pool, meter, log.write)
    except (JobError, RunError) as error:
        log.write(f"{error}\n")
        return error
    except Exception as error:
        traceback.print_exc()
        return RunError(f"a replica failed with {type(error).__name__}. Its log is {log.location}")
    return None


if __name__ == "__main__":
    main()

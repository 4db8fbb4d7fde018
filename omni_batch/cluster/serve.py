"""Inside a replica: run each unit through the one worker loop, and keep the engine between them."""

import os
import pickle
import queue
import signal
import socket
import sys
import threading
import time
import traceback
from contextlib import closing, redirect_stderr, suppress
from dataclasses import replace
from typing import NoReturn, TextIO, cast

from omni_batch.cluster.replica import BEAT_S, Beat, Unit
from omni_batch.errors import JobError, RunError, Stopped
from omni_batch.io.channel import Channel
from omni_batch.plan import Plan
from omni_batch.runner.log import Log
from omni_batch.runner.rows import run_rows
from omni_batch.runner.shared_meter import SharedMeter
from omni_batch.runner.workers import keep_engine, workers
from omni_batch.secrets import redacting
from omni_batch.signals import stoppable
from omni_batch.terminal import best_effort_output


class _Parent:
    """The process that started this one, which does not outlive it."""

    def __init__(self, channel: Channel, meter: SharedMeter) -> None:
        self.units: queue.SimpleQueue[Unit] = queue.SimpleQueue()
        self._channel, self._meter = channel, meter
        self._sending = threading.Lock()
        for work in (self._listen, self._beat):
            threading.Thread(target=work, daemon=True).start()

    def tell(self, unit_ended: bool = False, error: Exception | None = None) -> None:
        with self._sending, suppress(OSError):
            self._channel.send(Beat(self._meter.take(), self._meter.loaded, unit_ended, error))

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
    parent = _Parent(channel, meter)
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
            while True:
                error = _attempt(plan, parent.units.get(), meter, log)
                log.save()  # before the parent hears of an error, at which it may kill this process
                parent.tell(unit_ended=True, error=error)
        parent.tell()
    os._exit(75)


def _attempt(plan: Plan, unit: Unit, meter: SharedMeter, log: Log) -> Exception | None:
    job = plan.job
    if unit.rows.start != job.run.rows_of(plan.source.num_rows).start:
        # Only the shard's own first rows may show it to be hopeless; these could be one bad file.
        lenient = job.run.model_copy(update={"max_error_rate": 1})
        plan = replace(plan, job=job.model_copy(update={"run": lenient}))
    try:
        with redacting(job):
            run_rows(plan, unit.rows, meter, log, stages=[unit.stage])
    except (JobError, RunError) as error:
        log.write(f"{error}\n")
        return error
    except Exception as error:
        traceback.print_exc()
        return RunError(f"a replica failed with {type(error).__name__}. Its log is {log.location}")
    return None


if __name__ == "__main__":
    main()

"""The runner's end of a worker: start it, hand it work, notice that it died or hung, end it."""

import queue
import shutil
import subprocess
import tempfile
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from omni_batch.backend.messages import Launch, Report, StageSettings, Work
from omni_batch.backend.protocol import BackendLost
from omni_batch.columns.table import Widths
from omni_batch.config import RunConfig
from omni_batch.io.channel import Channel
from omni_batch.io.child import fatal_signal, start_child, wait_briefly
from omni_batch.worker.cleanup import end_group
from omni_batch.worker.diagnosis import Diagnosis
from omni_batch.worker.downloads import downloaded_bytes
from omni_batch.worker.environment import render_processes, worker_environment

KILLED = ", which is how the kernel ends a process when memory runs out"


class Worker:
    """A `Backend`: one vLLM engine and its render processes."""

    module = "omni_batch.worker"

    def __init__(self, launch: Launch, run: RunConfig, log: Callable[[str], None]) -> None:
        self.engine, self.settings = launch.engine, launch.settings
        self.run, self.log = run, log
        self.widths: Widths | None = None  # known once the worker has accepted the settings
        self.loaded = self.closed = False
        self._events: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._outbox: queue.SimpleQueue[list[Work] | None] = queue.SimpleQueue()
        self._rendering: dict[Channel, tuple[float, list[Work]]] = {}
        self._unanswered: dict[int, Work] = {}
        self._diagnosis = Diagnosis()
        self._last_sign = self._download_checked = time.monotonic()
        self._downloaded = 0

        self._scratch = tempfile.mkdtemp(prefix="omni_batch-")
        renderers = run.render_processes or render_processes(launch.memory_bytes)
        prompt = launch.settings.stage.prompt
        self._process, (self._lifeline, self._control, *self._renderers) = start_child(
            self.module,
            [self._scratch],
            2 + renderers,
            worker_environment(self._scratch, has_media=bool(prompt.images or prompt.audio or prompt.video)),
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            errors="replace",
        )
        self._logging = _thread(self._copy_log)
        _thread(self._listen, launch)
        for channel in self._renderers:
            _thread(self._supply, channel)

    @property
    def has_room(self) -> bool:
        return self._outbox.qsize() < 2 * len(self._renderers)

    @property
    def is_rendering(self) -> bool:
        return bool(self._rendering)

    def use(self, settings: StageSettings) -> None:
        """Go on to another stage. Nothing may be in flight."""
        self.settings, self.widths, self._last_sign = settings, None, time.monotonic()
        with suppress(OSError):
            self._control.send(settings)

    def wait_for_widths(self) -> Widths:
        while self.widths is None:
            self.poll(1, expecting=False)
        return self.widths

    def submit(self, works: list[Work]) -> None:
        self._unanswered.update((work.request_id, work) for work in works)
        self._outbox.put(works)

    def poll(self, timeout_s: float, expecting: bool) -> list[Report]:
        """What has come in. `expecting` says that rows are in flight, so that silence is a hang."""
        reports = []
        with suppress(queue.Empty):
            event = self._events.get(timeout=timeout_s)
            while True:
                if isinstance(event, Report):
                    reports.append(event)
                    for result in event.results:
                        del self._unanswered[result.request_id]
                    for request_id in event.again:
                        self._outbox.put([self._unanswered[request_id]])
                elif isinstance(event, Widths):
                    self.widths = event
                elif reports:  # hand over what was finished before the failure first
                    self._events.put(event)
                    return reports
                elif isinstance(event, BackendLost) and event.suspects is None:
                    raise self._death()
                else:
                    raise event
                event = self._events.get_nowait()
        if any(report.results for report in reports):
            self._last_sign = time.monotonic()
        else:
            # An idle engine reports too, but that is no sign of life for rows stuck on their way to it.
            if any(not (expecting and report.waited_s) for report in reports):
                self._last_sign = time.monotonic()
            self._check_health(expecting)
        return reports

    def close(self) -> None:
        if self.closed:  # its process id may be another's by now
            return
        self.closed = True
        end_group(self._process.pid, self._scratch)
        wait_briefly(self._process, 3)
        self._logging.join(1)
        for channel in (self._lifeline, self._control, *self._renderers):
            channel.close()
            self._outbox.put(None)
        shutil.rmtree(self._scratch, ignore_errors=True)  # in case it wrote there in its last moments

    def _check_health(self, expecting: bool) -> None:
        now = time.monotonic()
        if self._process.poll() is not None:  # vLLM's own children may be holding its sockets open
            time.sleep(0.2)  # for its last message, which may say that the job is wrong
            self._events.put(BackendLost("the engine died"))
        for since, works in list(self._rendering.values()):
            if now - since > self.run.stall_timeout_s:
                raise BackendLost(f"a render process hung for {self.run.stall_timeout_s:g} s", works)
        if not self.loaded and now - self._download_checked > self.run.startup_timeout_s / 10:
            self._download_checked = now
            if (size := downloaded_bytes(self.engine)) != self._downloaded:
                self._downloaded, self._last_sign = size, now
        limit = self.run.stall_timeout_s if self.loaded else self.run.startup_timeout_s
        if now - self._last_sign > limit and (expecting or self.widths is None):
            raise BackendLost(f"the engine did nothing for {limit:g} s")

    def _death(self) -> Exception:
        if name := fatal_signal(self._process):
            return BackendLost(f"the engine was killed by {name}{KILLED if name == 'SIGKILL' else ''}")
        self.close()  # so that the log is whole
        if not self.loaded and (hopeless := self._diagnosis.failed_start()):
            return hopeless
        cause = self._diagnosis.cause or "no cause in its log, as when it is killed for lack of memory"
        return BackendLost(f"the engine died: {cause.rstrip('.')}")

    def _copy_log(self) -> None:
        assert self._process.stdout is not None
        with self._process.stdout as lines:
            for line in lines:
                self._diagnosis.read(line)
                self.log(line)

    def _listen(self, launch: Launch) -> None:
        try:
            self._control.send(launch)
            while True:
                event = self._control.receive()
                if isinstance(event, Report) and not self.loaded:
                    self._last_sign, self.loaded = time.monotonic(), True
                self._events.put(event)
        except OSError:
            self._events.put(BackendLost("the engine died"))

    def _supply(self, channel: Channel) -> None:
        try:
            while channel.receive() is None and (works := self._outbox.get()) is not None:
                self._rendering[channel] = (time.monotonic(), works)
                channel.send((self.settings, works))
                self._events.put(Report(channel.receive()))
                del self._rendering[channel], works
        except OSError:
            time.sleep(0.5)  # a dead engine takes the render processes along, and its word should come first
            _, works = self._rendering.get(channel, (0, []))
            self._events.put(BackendLost("a render process died", works))


def _thread(target: Callable[..., None], *args: Any) -> threading.Thread:
    thread = threading.Thread(target=target, args=args, daemon=True)
    thread.start()
    return thread

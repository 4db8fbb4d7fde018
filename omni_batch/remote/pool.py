"""A stage's servers together: which one gets each request, and what becomes of a failed one."""

import asyncio
import os
import resource
from collections import OrderedDict, deque
from collections.abc import Callable, Coroutine
from contextlib import suppress
from dataclasses import dataclass, field
from time import monotonic
from typing import Any

from omni_batch.backend.messages import Result, StageSettings, Work
from omni_batch.columns.table import Answer, Widths
from omni_batch.config import ModelConfig
from omni_batch.errors import JobError, RowError, RunError
from omni_batch.records import Prompt
from omni_batch.remote.bodies import samples_of
from omni_batch.remote.client import Failure
from omni_batch.remote.server import Server, Setbacks, backoff_s

TICK_S = 0.01
# For the other servers to say that they are up, so that the first rows do not all go to one.
GREETING_S = 1
# A request waits this long for the server that has its prefix, while another has nothing to do.
LOYALTY_S = 1
MOST_IN_FLIGHT = 8192  # for each server
SPARE_FILES = 512
REMEMBERED_PREFIXES = 100_000
# Encoded media are held as base64, and again in the body. A page's size is not known until it is drawn.
COPIES_IN_FLIGHT, EXCERPT_BYTES = 3, 1 << 20

Event = list[Result] | Widths | Exception


@dataclass(slots=True)
class _Row:
    work: Work
    outcomes: list[Any]  # for each sample
    unanswered: int


@dataclass(slots=True)
class _Call:
    """One sample's request."""

    row: _Row
    sample: int
    prompt: Prompt
    affinity: int
    num_bytes: int
    setbacks: Setbacks = field(default_factory=Setbacks)
    queued_at: float = 0


@dataclass(slots=True)
class _Lane:
    server: Server
    waiting: deque[_Call] = field(default_factory=deque)
    sending: dict[asyncio.Task[None], _Call] = field(default_factory=dict)
    widths: Widths | None = None


def servers_of(settings: StageSettings, stall_s: float) -> list[Server]:
    model = settings.stage.model
    most = min(max((_open_files() - SPARE_FILES) // len(model.endpoint), 1), MOST_IN_FLIGHT)
    pairs = zip(model.endpoint, _keys(model), strict=True)
    return [Server(url, key, settings, stall_s, most) for url, key in pairs]


class Pool:
    """It lives in one event loop. Others may read `capacity`."""

    def __init__(
        self, settings: StageSettings, stall_s: float, max_bytes: int, emit: Callable[[Event], None]
    ) -> None:
        self.capacity = 0  # the requests that the servers take at once
        self._stage, self._stall_s, self._free_bytes, self._emit = settings.stage, stall_s, max_bytes, emit
        self._lanes = [_Lane(server) for server in servers_of(settings, stall_s)]
        self._unplaced: deque[_Call] = deque()
        self._homes: OrderedDict[int, _Lane] = OrderedDict()
        self._results: list[Result] = []
        self._tasks: set[asyncio.Task[None]] = set()
        self._widths: Widths | None = None

    async def run(self) -> None:
        """Until it is cancelled, or every server has failed for too long."""
        began, servers = monotonic(), [lane.server for lane in self._lanes]
        for lane in self._lanes:
            self._start(self._watch(lane))
        try:
            while not all(server.is_hopeless for server in servers):
                self.capacity = sum(server.concurrency.limit for server in servers)
                have_answered = all(lane.widths or lane.server.failure for lane in self._lanes)
                if not self._widths and (have_answered or monotonic() - began > GREETING_S):
                    self._announce()
                self._dispatch()
                self._hand_over()
                await asyncio.sleep(TICK_S)
            causes = "".join(f"\n  {server.url}: {server.failure}" for server in servers)
            raise RunError(
                f"model.endpoint: no server has answered for {self._stall_s:g} s (run.stall_timeout_s). "
                f"Run the job again to resume it.{causes}"
            )
        finally:
            self._hand_over()
            for task in asyncio.all_tasks() - {asyncio.current_task()}:
                task.cancel()
            for server in servers:
                await server.client.close()

    def add(self, works: list[Work]) -> None:
        for work in works:
            try:
                prompts = samples_of(self._stage, work)
            except RowError as error:
                self._results.append(Result(work.request_id, error=error))
                continue
            row = _Row(work, [None] * len(prompts), len(prompts))
            size = sum(max(each.num_bytes, EXCERPT_BYTES * bool(each.excerpt)) for each in work.prompt.media)
            affinity = work.affinity or (hash(work.identity) if len(prompts) > 1 else 0)
            self._unplaced.extend(
                _Call(row, sample, prompt, affinity, COPIES_IN_FLIGHT * size)
                for sample, prompt in enumerate(prompts)
            )
        self._dispatch()

    def _announce(self) -> None:
        if widths := next((lane.widths for lane in self._lanes if lane.widths), None):
            self._widths = widths
            self._emit(widths)

    def _hand_over(self) -> None:
        """Many at a time, since each hand-over takes the interpreter from this thread."""
        if self._results:
            results, self._results = self._results, []
            self._emit(results)

    def _dispatch(self) -> None:
        now = monotonic()
        while free := [lane for lane in self._lanes if lane.server.has_room(now)]:
            if self._free_bytes <= 0 and any(lane.sending for lane in self._lanes):
                return
            idlest = min(free, key=lambda lane: lane.server.in_flight)
            if lane := next((lane for lane in free if lane.waiting), None):
                self._send(lane, lane.waiting.popleft())
            elif self._unplaced:
                call = self._unplaced.popleft()
                call.queued_at = now
                self._home(call, idlest).waiting.append(call)
            else:
                behind = max(self._lanes, key=lambda lane: len(lane.waiting))
                if not behind.waiting or now - behind.waiting[0].queued_at < LOYALTY_S:
                    return
                self._send(idlest, behind.waiting.pop())

    def _home(self, call: _Call, idlest: _Lane) -> _Lane:
        """The server that has been sent the call's prefix or media already, if it is still up."""
        if not call.affinity or len(self._lanes) == 1:
            return idlest
        home = self._homes.pop(call.affinity, idlest)
        home = self._homes[call.affinity] = home if home.server.is_up else idlest
        if len(self._homes) > REMEMBERED_PREFIXES:
            self._homes.popitem(last=False)
        return home

    def _send(self, lane: _Lane, call: _Call) -> None:
        lane.sending[self._start(self._attempt(lane, call))] = call
        lane.server.in_flight += 1
        self._free_bytes -= call.num_bytes

    def _release(self, lane: _Lane, task: Any) -> _Call:
        call = lane.sending.pop(task)
        lane.server.in_flight -= 1
        self._free_bytes += call.num_bytes
        return call

    async def _attempt(self, lane: _Lane, call: _Call) -> None:
        outcome = await lane.server.outcome(call.prompt, call.setbacks)
        self._release(lane, asyncio.current_task())
        if isinstance(outcome, Failure):
            if outcome.is_overload:
                call.affinity = 0
            self._unplaced.append(call)
        else:
            self._finish(call, self._checked(outcome))
        self._dispatch()

    def _checked(self, outcome: Answer | RowError) -> Answer | RowError:
        if isinstance(outcome, Answer) and self._widths:
            for vector in (outcome.embedding, outcome.probabilities):
                if vector is not None and vector.shape != (width := self._widths.pooled,):
                    return RowError(
                        "engine", f"the server gave {vector.size} numbers, and the column has {width}."
                    )
        return outcome

    def _finish(self, call: _Call, outcome: Answer | RowError) -> None:
        row = call.row
        row.outcomes[call.sample] = outcome
        row.unanswered -= 1
        if not row.unanswered:
            error = next((each for each in row.outcomes if isinstance(each, RowError)), None)
            self._results.append(Result(row.work.request_id, [] if error else row.outcomes, error))

    async def _watch(self, lane: _Lane) -> None:
        """Bring the server in whenever it is up, and give its requests to the others when it is not."""
        server, tries = lane.server, 0
        while True:
            if await server.has_gone_silent():
                for task in list(lane.sending):
                    task.cancel()
                    self._unplaced.appendleft(self._release(lane, task))
            if not server.is_up:
                self._unplaced.extendleft(reversed(lane.waiting))
                lane.waiting.clear()
                with suppress(Failure):
                    lane.widths = await server.greet()
                if len({each.widths for each in self._lanes} - {None}) > 1:
                    raise JobError("model.endpoint: the servers give vectors of different lengths.")
            tries = 0 if server.is_up else tries + 1
            await asyncio.sleep(max(min(backoff_s(tries), self._stall_s), server.resume_at - monotonic()))

    def _start(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        task = asyncio.create_task(work)
        self._tasks.add(task)  # the loop itself holds a task only weakly
        task.add_done_callback(self._ended)
        return task

    def _ended(self, task: asyncio.Task[None]) -> None:
        self._tasks.discard(task)
        if not task.cancelled() and isinstance(error := task.exception(), Exception):
            self._hand_over()
            self._emit(error)


def _keys(model: ModelConfig) -> list[str | None]:
    """For each server."""
    keys: list[str | None] = []
    for name in model.api_key_env:
        key = os.environ.get(name, "").strip()
        if not (key and key.isascii() and key.isprintable()):
            raise JobError(f"model.api_key_env: the environment variable {name} holds no key.")
        keys.append(key)
    return keys if len(keys) > 1 else (keys or [None]) * len(model.endpoint)


def _open_files() -> int:
    """Each request holds a socket, and the usual soft limit of 1,024 is less than one GPU's batch."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 1 << 16)), hard))
    return resource.getrlimit(resource.RLIMIT_NOFILE)[0]

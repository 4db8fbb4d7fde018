"""A worker with no model and no process, whose answers can be worked out from the prompt.

Words in a prompt steer it: `refuse` is an error row, `flaky` is one while `Backend.flaky`, `long` is cut off,
and `wide` is truncated.
"""

import hashlib
import json
import pickle
import queue
import random
import threading
import time
from collections import deque
from contextlib import closing
from contextvars import ContextVar
from dataclasses import dataclass, field
from itertools import count

from omni_batch import job
from omni_batch.backend.messages import Report, Result
from omni_batch.backend.protocol import BackendLost
from omni_batch.cluster import fleet, serve, spread
from omni_batch.cluster.devices import Share
from omni_batch.cluster.replica import Beat, ReplicaLost
from omni_batch.columns.table import Answer, Widths
from omni_batch.errors import RowError
from omni_batch.runner import workers
from omni_batch.runner.log import Log
from omni_batch.runner.shared_meter import SharedMeter
from omni_batch.signals import Interrupt

GREEDY = "greedy"

_replica = ContextVar("replica", default=None)  # whose thread this is


class _Killed(BaseException):
    """Ends a replica without a word to its fleet."""


def seeded_draw(seed, identity, sample):
    return hashlib.sha256(f"{seed}:{identity}:{sample}".encode()).hexdigest()[:12]


def answer(text, draw, sampling):
    """The columns of one sample. With a JSON schema the answer is an object, and not whole if cut off."""
    generation = f"{text}~{draw}"
    if "structured_outputs" in sampling:
        generation = json.dumps({"answer": generation})[: -1 if "long" in text else None]
    token = {"token_id": len(text), "token": draw, "logprob": -0.5, "rank": 1}
    return {
        "generation": generation,
        "finish_reason": "length" if "long" in text else "stop",
        "num_prompt_tokens": len(text),
        "num_output_tokens": 1,
        "truncated": "wide" in text,
        "logprobs": [token | {"top": [token] * sampling.get("logprobs", 0)}],
    }


@dataclass
class Backend:
    """What all the stand-ins of a test share, and what is to go wrong with them."""

    chance: random.Random = field(default_factory=lambda: random.Random(0))
    flaky: bool = False
    stop_after: int | None = None  # answers, after which the runner gets a signal
    die_after: int | None = None  # answers, after which one worker is lost
    start_errors: dict = field(default_factory=dict)  # by replica: what its workers, or it, fail with
    kill_after: int | None = None  # answers, after which one replica is lost
    works: list = field(default_factory=list)  # all that were answered
    batches: list = field(default_factory=list)  # as they were submitted
    draws: count = field(default_factory=count)

    def install(self, monkeypatch, with_report=False):
        """The report takes longer than all the rest of a small job."""

        def shares(planned, most):
            replicas = min(planned.cluster.replicas or 1, most)
            return [Share(index, 1, replicas) for index in range(replicas)] if replicas > 1 else []

        # Another test's `keep_engine` must neither lose its real engine nor keep a stand-in.
        monkeypatch.setattr(workers, "_kept", ContextVar("kept", default=None))
        monkeypatch.setattr(workers, "Worker", lambda *arguments: StandInWorker(self, *arguments))
        monkeypatch.setattr(spread, "ReplicaProcess", lambda start, share: StandInReplica(self, start, share))
        monkeypatch.setattr(spread, "local_shares", shares)
        monkeypatch.setattr(fleet, "POLL_S", 0.0005)
        if not with_report:
            monkeypatch.setattr(job, "write_report", lambda *_: None)
        return self

    def result(self, stage, work):
        self.works.append(work)
        prompt = work.prompt
        text = prompt.text if prompt.messages is None else _text_of(prompt.messages[-1]["content"])
        text += "".join(media.content.decode() for media in prompt.media)
        if "refuse" in text or (self.flaky and "flaky" in text):
            return Result(work.request_id, error=RowError("validate", "the stand-in refuses this prompt"))
        sampling = stage.sampling | (prompt.sampling or {})
        draws = (self._draw(sampling, work.identity, sample) for sample in range(sampling.get("n", 1)))
        return Result(work.request_id, [Answer(**answer(text, draw, sampling)) for draw in draws])

    def _draw(self, sampling, identity, sample):
        if sampling.get("temperature") == 0:
            return GREEDY
        if "seed" in sampling:
            return seeded_draw(sampling["seed"], identity, sample)
        return f"draw{next(self.draws)}"


class StandInWorker:
    """Takes the place of `worker.process.Worker`. It answers a few requests at a time, out of order."""

    has_room = True
    is_rendering = False

    def __init__(self, backend, launch, run, log):
        self.engine, self.settings, self.run, self.log = launch.engine, launch.settings, run, log
        self.widths = None
        self.loaded = self.closed = False
        self._backend, self._waiting = backend, []

    def use(self, settings):
        assert not self._waiting
        self.settings, self.widths = settings, None

    def wait_for_widths(self):
        self.poll(0, expecting=False)
        return self.widths

    def submit(self, works):
        assert self.widths and not self.closed
        self._waiting += works
        self._backend.batches.append(works)

    def poll(self, timeout_s, expecting):
        backend, replica = self._backend, _replica.get()
        if replica and replica.is_stopped:
            raise _Killed
        if error := backend.start_errors.get(replica and replica.index):
            raise error
        self.widths, self.loaded = Widths(), True
        if not self._waiting:
            time.sleep(0.0002)  # lets the feed's threads run
            return []
        if backend.stop_after is not None and len(backend.works) >= backend.stop_after:
            backend.stop_after = None
            raise Interrupt("SIGTERM")
        if replica and backend.kill_after is not None and len(backend.works) >= backend.kill_after:
            backend.kill_after = None
            raise _Killed
        if backend.die_after is not None and len(backend.works) >= backend.die_after:
            backend.die_after = None
            raise BackendLost("the engine died")
        backend.chance.shuffle(self._waiting)
        done, self._waiting = self._waiting[:3], self._waiting[3:]
        return [Report([backend.result(self.settings.stage, work) for work in done])]

    def close(self):
        self.closed = True


class StandInReplica:
    """Takes the place of `cluster.replica.ReplicaProcess`, with a thread. Its signals go to the job."""

    def __init__(self, backend, start, share):
        self.index, self.is_stopped, self.units = share.index, False, queue.SimpleQueue()
        self._backend, self._meter, self._beats = backend, SharedMeter(), deque()
        if not isinstance(backend.start_errors.get(self.index), ReplicaLost):
            self.tell()
        self._thread = threading.Thread(target=self._serve, args=[pickle.loads(start.plan)], daemon=True)
        self._signal = None
        self._thread.start()

    def send(self, unit):
        self.units.put(pickle.loads(pickle.dumps(unit)))

    def tell(self, **news):
        self._beats.append(Beat(self._meter.take(), self._meter.loaded, **news))

    def beats(self):
        if signal := self._signal:
            self._signal = None
            raise signal
        if self._beats:
            return [self._beats.popleft()]
        if not self._thread.is_alive() or isinstance(self._backend.start_errors.get(self.index), ReplicaLost):
            raise ReplicaLost("ended with status 1")
        return []

    def stop(self):
        self.is_stopped = True
        self.units.put(None)
        self.units.put(None)  # one may answer its feed
        self._thread.join()
        self._signal = None

    kill = stop

    def _serve(self, plan):
        _replica.set(self)
        try:
            with closing(Log(plan, self.index)) as log, workers.workers() as pool:
                serve.serve(plan, self, pool, self._meter, log)
        except Interrupt as signal:
            self._signal = signal
        except _Killed:
            pass


def _text_of(content):
    return content if isinstance(content, str) else "".join(part.get("text", "") for part in content)


def judged(row):
    """An `output.function` that filters, fails and adds a column."""
    if "explode" in row["q"]:
        raise ValueError("half a pair: \ud83d")
    return False if "drop" in row["q"] and row["sample"] == 0 else {"length": len(row["q"])}


def without_skips(row):
    """A `prompt.function`. Stored plans hold a hash of this very text."""
    return "skip" not in (row["q"] or "")

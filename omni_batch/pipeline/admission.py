"""Which requests may be sent now: those whose rows, media and expected results fit in the memory budget."""

from dataclasses import dataclass
from functools import cache
from typing import Any

import msgspec
import numpy as np

from omni_batch.backend.messages import MAX_SAMPLES
from omni_batch.columns.table import Answer, Tokens, Widths, column_bytes
from omni_batch.config import Job, Stage
from omni_batch.config.engine import context_length, whole_number
from omni_batch.io.budget import Budget
from omni_batch.pipeline.order import Request
from omni_batch.pipeline.results import Finished
from omni_batch.plan.sizing import USUAL_TOKENS
from omni_batch.records import Prompt

_OBJECT_BYTES, _DICT_BYTES = 32, 184
_LONGEST_CONTEXT = 1 << 17


@dataclass(slots=True)
class RequestBatch:
    """Requests with one `carried` table, which no other batch has, and the bytes counted for them."""

    requests: list[Request]
    lookahead_bytes: int
    fetched_bytes: int = 0


@dataclass(slots=True)
class _Admitted:
    shared_bytes: int  # held until the last request is committed
    result_bytes: int  # expected of each request
    uncommitted: int


class Admission:
    """A request is counted from its first sending until its commit, through any turns and restarts."""

    def __init__(self, job: Job, stage: Stage, budget: Budget) -> None:
        self._job, self._stage, self._budget = job, stage, budget
        self._account = budget.in_flight
        self._admitted: dict[int, _Admitted] = {}  # by the id of `carried`
        self._recent_bytes = 0  # of a result, on average, in case the estimates are too low
        self._sample_bytes = cache(self._estimate)
        self.waiting: RequestBatch | None = None
        self.is_full = False  # requests were refused, and nothing has been released since

    def admit(self, widths: Widths, is_idle: bool) -> list[Request]:
        """As many of the waiting requests as fit: at least one, if none is in flight or uncommitted.

        Even then the account need not be empty. A row that ended a worker stays until another has succeeded.
        """
        batch = self.waiting
        assert batch is not None
        key, self.is_full = id(batch.requests[0].carried), True
        if key not in self._admitted:
            shared = batch.lookahead_bytes + batch.fetched_bytes
            if not self._take(shared, is_idle):
                return []
            self._budget.lookahead.release(batch.lookahead_bytes)
            self._budget.fetched.release(batch.fetched_bytes)
            expected = sum(self._expected(request, widths) for request in batch.requests) // len(
                batch.requests
            )
            self._admitted[key] = _Admitted(shared, max(expected, self._recent_bytes, 1), len(batch.requests))
        admitted = self._admitted[key]
        room = self._account.limit - self._account.held
        count = max(min(len(batch.requests), room // admitted.result_bytes), 1)
        if not self._take(count * admitted.result_bytes, is_idle):
            return []
        requests, batch.requests = batch.requests[:count], batch.requests[count:]
        self.waiting, self.is_full = batch if batch.requests else None, False
        return requests

    def note_results(self, finished: Finished) -> None:
        """Measure them, and count what they take beyond what was expected."""
        excess = total = answered = 0
        for request, result in finished:
            request.result_bytes = size = sum(map(_answer_bytes, result.samples))
            excess += max(size - self._admitted[id(request.carried)].result_bytes, 0)
            total, answered = total + size, answered + bool(size)
        self._account.charge(excess)
        if answered:
            self._recent_bytes = max(total // answered, self._recent_bytes * 9 // 10)

    def release(self, committed: Finished) -> None:
        size = 0
        for request, _ in committed:
            admitted = self._admitted[id(request.carried)]
            size += max(request.result_bytes, admitted.result_bytes)
            admitted.uncommitted -= 1
            if not admitted.uncommitted:
                size += self._admitted.pop(id(request.carried)).shared_bytes
        self._account.release(size)
        self.is_full = False

    def _take(self, size: int, is_idle: bool) -> bool:
        return self._account.try_take(size, own=self._account.held if is_idle else 0)

    def _expected(self, request: Request, widths: Widths) -> int:
        if not isinstance(prompt := request.prompt, Prompt):
            return 0
        sampling = self._stage.sampling | prompt.sampling if prompt.sampling else self._stage.sampling
        output = whole_number(sampling.get("max_tokens"), USUAL_TOKENS)
        # Rounded up to powers of two, lengths have few values to estimate.
        size = self._sample_bytes(
            widths, (request.num_bytes // 4).bit_length(), (output - 1).bit_length(), len(prompt.media)
        )
        return size * min(whole_number(sampling.get("n"), 1), MAX_SAMPLES)

    def _estimate(self, widths: Widths, text_bits: int, output_bits: int, media: int) -> int:
        stage = self._stage
        context = context_length(stage.engine, _LONGEST_CONTEXT)
        prompt = min(2**text_bits + media * USUAL_TOKENS, context)
        tokens = Tokens(prompt, min(2**output_bits, context), media, media * USUAL_TOKENS)
        return _DICT_BYTES + sum(column_bytes(self._job, stage, widths, tokens, as_answer=True).values())


def _answer_bytes(answer: Answer) -> int:
    values = msgspec.structs.astuple(answer)
    return _DICT_BYTES + sum([_python_bytes(value) for value in values if value is not None])


def _python_bytes(value: Any) -> int:
    """About what a value takes. The items of a long list are taken to be like its last."""
    kind = type(value)
    if kind is str:
        return _OBJECT_BYTES + len(value)
    if kind is dict:
        return _DICT_BYTES + sum(map(_python_bytes, value.values()))
    if kind is np.ndarray:
        return int(value.nbytes)
    if kind is not list or not value:
        return _OBJECT_BYTES
    is_even = isinstance(value[-1], dict | int)
    return len(value) * _python_bytes(value[-1]) if is_even else sum(map(_python_bytes, value))

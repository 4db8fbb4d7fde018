"""Which tasks may be sent now: those whose rows, media and expected results fit in the memory budget."""

from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np

from omni_batch.budget import Budget
from omni_batch.config import Job, Stage
from omni_batch.plan.sizing import USUAL_TOKENS, Tokens, column_bytes, whole_number
from omni_batch.records import Prompt
from omni_batch.runner.results import MAX_SAMPLES, Finished
from omni_batch.schedule import Task
from omni_batch.worker.messages import Widths

# Results come as Python objects. In those, a logprob or a token id takes this many times its size in Arrow.
_AS_OBJECTS = 12
_OBJECT_BYTES, _DICT_BYTES = 32, 184
_LONGEST_CONTEXT = 1 << 17


@dataclass(slots=True)
class Batch:
    """Tasks with one `carried` table, which no other batch has, and the bytes that are counted for them."""

    tasks: list[Task]
    lookahead_bytes: int
    fetched_bytes: int = 0


@dataclass(slots=True)
class _Admitted:
    shared_bytes: int  # held until the last task is committed
    result_bytes: int  # expected of each task
    uncommitted: int


class Admission:
    """A task is counted from when it is first sent until it is committed, through any turns and restarts."""

    def __init__(self, job: Job, stage: Stage, budget: Budget) -> None:
        self._job, self._stage, self._budget = job, stage, budget
        self._account = budget.in_flight
        self._admitted: dict[int, _Admitted] = {}  # by the id of `carried`
        self._recent_bytes = 0  # of a result, on average, in case the estimates are too low
        self._sample_bytes = cache(self._estimate)
        self.waiting: Batch | None = None
        self.is_full = False  # tasks were refused, and nothing has been released since

    def admit(self, widths: Widths, is_idle: bool) -> list[Task]:
        """As many of the waiting tasks as fit: at least one, if none is in flight or waits to be committed.

        Even then the account need not be empty. A row that ended a worker stays until another has succeeded.
        """
        batch = self.waiting
        assert batch is not None
        key, self.is_full = id(batch.tasks[0].carried), True
        if key not in self._admitted:
            shared = batch.lookahead_bytes + batch.fetched_bytes
            if not self._take(shared, is_idle):
                return []
            self._budget.lookahead.release(batch.lookahead_bytes)
            self._budget.fetched.release(batch.fetched_bytes)
            expected = sum(self._expected(task, widths) for task in batch.tasks) // len(batch.tasks)
            self._admitted[key] = _Admitted(shared, max(expected, self._recent_bytes, 1), len(batch.tasks))
        admitted = self._admitted[key]
        room = self._account.limit - self._account.held
        count = max(min(len(batch.tasks), room // admitted.result_bytes), 1)
        if not self._take(count * admitted.result_bytes, is_idle):
            return []
        tasks, batch.tasks = batch.tasks[:count], batch.tasks[count:]
        self.waiting, self.is_full = batch if batch.tasks else None, False
        return tasks

    def note_results(self, finished: Finished) -> None:
        """Measure them, and count what they take beyond what was expected."""
        excess = total = answered = 0
        for task, result in finished:
            task.result_bytes = size = sum(map(_python_bytes, result.samples))
            excess += max(size - self._admitted[id(task.carried)].result_bytes, 0)
            total, answered = total + size, answered + bool(size)
        self._account.charge(excess)
        if answered:
            self._recent_bytes = max(total // answered, self._recent_bytes * 9 // 10)

    def release(self, committed: Finished) -> None:
        size = 0
        for task, _ in committed:
            admitted = self._admitted[id(task.carried)]
            size += max(task.result_bytes, admitted.result_bytes)
            admitted.uncommitted -= 1
            if not admitted.uncommitted:
                size += self._admitted.pop(id(task.carried)).shared_bytes
        self._account.release(size)
        self.is_full = False

    def _take(self, size: int, is_idle: bool) -> bool:
        return self._account.try_take(size, own=self._account.held if is_idle else 0)

    def _expected(self, task: Task, widths: Widths) -> int:
        if not isinstance(prompt := task.prompt, Prompt):
            return 0
        sampling = self._stage.sampling | prompt.sampling if prompt.sampling else self._stage.sampling
        output = whole_number(sampling.get("max_tokens"), USUAL_TOKENS)
        # Rounded up to powers of two, lengths have few values to estimate.
        size = self._sample_bytes(
            widths, (task.num_bytes // 4).bit_length(), (output - 1).bit_length(), len(prompt.media)
        )
        return size * min(whole_number(sampling.get("n"), 1), MAX_SAMPLES)

    def _estimate(self, widths: Widths, text_bits: int, output_bits: int, media: int) -> int:
        stage = self._stage
        context = whole_number(stage.engine.get("max_model_len"), _LONGEST_CONTEXT)
        prompt = min(2**text_bits + media * USUAL_TOKENS, context)
        tokens = Tokens(prompt, min(2**output_bits, context), media, media * USUAL_TOKENS)
        return _DICT_BYTES + sum(
            size * (_AS_OBJECTS if name.endswith(("logprobs", "token_ids")) else 1)
            for name, size in column_bytes(self._job, stage, widths, tokens).items()
        )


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

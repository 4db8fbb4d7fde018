"""An input row as a group of requests: it asks for more as results come in, and is committed whole."""

from collections import deque
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass, field

import msgspec

from omni_batch.backend.messages import ClipPiece, Result, Work
from omni_batch.columns.table import Answer
from omni_batch.pipeline.order import Request
from omni_batch.pipeline.results import Finished
from omni_batch.records import Prompt


@dataclass(frozen=True, slots=True)
class Step:
    """One of a row's requests."""

    prompt: Prompt
    seed_suffix: str = ""  # added to the row's identity, to give this request draws of its own
    piece: ClipPiece | None = None


# Yields steps that can run together, is sent their results in order, and returns the row's result.
Steps = Generator[list[Step], list[Result], Result]


@dataclass(slots=True)
class _Group:
    row: Request
    steps: Steps
    results: dict[int, Result | None] = field(default_factory=dict)  # of the current steps, by request id
    unanswered: int = 0


class Groups:
    def __init__(self, steps_of: Callable[[Request], Steps] | None) -> None:
        """With no `steps_of`, each row is a single request."""
        self._steps_of = steps_of
        self._asked: dict[int, tuple[_Group, Step]] = {}  # by request id
        self.waiting: deque[list[Request]] = deque()  # further requests, to be sent before new rows

    def begin(self, rows: list[Request]) -> list[Request]:
        """The first requests of these rows."""
        if self._steps_of is None:
            return rows
        requests = []
        for row in rows:
            if isinstance(row.prompt, Prompt):
                group = _Group(row, self._steps_of(row))
                requests += self._ask(group, next(group.steps))
            else:
                requests.append(row)
        return requests

    def work(self, request: Request, identity: str) -> Work:
        if request.id not in self._asked:
            return Work(request.id, request.valid_prompt, identity, None, request.affinity)
        group, step = self._asked[request.id]
        affinity = group.row.affinity or hash(identity)  # a row's turns and tries share a prefix
        return Work(request.id, step.prompt, identity + step.seed_suffix, step.piece, affinity)

    def advance(self, answered: Finished) -> Finished:
        """The rows that are whole or have failed. The others' next requests go into `waiting`."""
        if not self._asked:
            return answered
        finished, further = [], []
        for request, result in answered:
            if request.id not in self._asked:
                finished.append((request, result))
                continue
            group, _ = self._asked.pop(request.id)
            group.results[request.id] = result
            group.unanswered -= 1
            if not group.unanswered:
                outcome = _resumed(group)
                if isinstance(outcome, Result):
                    finished.append((group.row, outcome))
                else:
                    further += self._ask(group, outcome)
        if further:
            self.waiting.append(further)
        return finished

    def _ask(self, group: _Group, steps: list[Step]) -> list[Request]:
        row = group.row
        requests = [
            Request(step.prompt, row.positions, row.digest, row.num_bytes, row.carried) for step in steps
        ]
        self._asked |= {request.id: (group, step) for request, step in zip(requests, steps, strict=True)}
        group.results, group.unanswered = dict.fromkeys(request.id for request in requests), len(requests)
        return requests


def single(prompt: Prompt, seed_suffix: str = "") -> Steps:
    (result,) = yield [Step(prompt, seed_suffix)]
    return result


def with_totals(answers: Sequence[Answer]) -> Answer:
    """The last of a row's answers, with the token counts and flags of them all."""
    return msgspec.structs.replace(
        answers[-1],
        finish_reason=next((each.finish_reason for each in answers if each.finish_reason != "stop"), "stop"),
        truncated=any(each.truncated for each in answers),
        num_prompt_tokens=sum(each.num_prompt_tokens or 0 for each in answers),
        num_output_tokens=sum(each.num_output_tokens or 0 for each in answers),
    )


def _resumed(group: _Group) -> list[Step] | Result:
    try:
        return group.steps.send([result for result in group.results.values() if result])
    except StopIteration as end:
        return end.value

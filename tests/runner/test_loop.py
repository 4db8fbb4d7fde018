"""The main loop on its own, between a list of batches and a scripted backend."""

from types import SimpleNamespace
from unittest import mock

import pytest

from omni_batch.backend.messages import Report, Result
from omni_batch.backend.protocol import BackendLost
from omni_batch.columns.table import Answer, Widths
from omni_batch.errors import RowError
from omni_batch.pipeline.groups import Groups
from omni_batch.pipeline.multi_turn import turn_by_turn
from omni_batch.pipeline.order import Request
from omni_batch.records import Prompt
from omni_batch.runner.loop import Loop
from omni_batch.runner.recovery import Recovery


class Scripted:
    """Answers one request a poll with its number of turns, and is lost at the polls that are listed."""

    has_room, loaded, is_rendering, widths = True, True, False, Widths()

    def __init__(self, polls, losses):
        self._polls, self._losses, self._works = polls, losses, []

    def submit(self, works):
        self._works += works

    def poll(self, timeout_s, expecting):
        if next(self._polls) in self._losses:
            raise BackendLost("it died")
        work, *self._works = self._works or [None]
        answer = work and Answer(str(len(work.prompt.messages)), "stop", num_prompt_tokens=1)
        return [Report([Result(work.request_id, [answer])])] if work else []

    def close(self):
        self._works = None


def conversation(answers):
    turns = [{"role": "user", "content": "?"}, {"role": "assistant", "content": None}] * answers
    return Prompt(messages=turns[:-1])


@pytest.mark.parametrize("losses", [(), *((poll,) for poll in range(6)), (1, 4)])
def test_each_row_is_committed_once_and_whole_wherever_the_backend_is_lost(losses):
    prompts = [conversation(3), RowError("read", "bad"), conversation(1), conversation(2)]
    batches = [[Request(prompt, [row])] for row, prompt in enumerate(prompts)]
    feed = SimpleNamespace(exhausted=False, admission=mock.Mock(is_full=False))
    feed.get = lambda *_: batches.pop(0) if batches else setattr(feed, "exhausted", True)
    polls, committed = iter(range(1000)), []
    loop = Loop(
        lambda: Scripted(polls, losses),
        lambda batch: [""] * len(batch),
        lambda widths, finished: committed.extend(finished),
        Groups(lambda row: turn_by_turn(row.prompt)),
        Recovery(8),
        mock.Mock(),
    )

    loop.run(feed, lambda: False)
    loop.commit()

    found = sorted((*request.positions, [s.answers for s in result.samples]) for request, result in committed)
    assert found == [(0, [["1", "3", "5"]]), (1, []), (2, [["1"]]), (3, [["1", "3"]])]

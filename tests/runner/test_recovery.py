import random

import pytest

from omni_batch.errors import RunError
from omni_batch.pipeline.order import Request
from omni_batch.records import Prompt
from omni_batch.runner.recovery import Recovery


def play(requests, kills, harmless=None):
    """Run until every request has succeeded or been blamed. `kills` says whether a batch ends the engine."""
    recovery, succeeded, blamed = Recovery(8, harmless), [], []
    recovery.again.append(requests)
    while recovery.has_work:
        batch = []
        while more := recovery.next_batch(lambda: None, is_idle=not batch):
            batch += more
        if kills(batch):
            recovery.note_loss("it died", batch, batch, was_loaded=True)
        else:
            succeeded += [request for request in batch if request.positions]
            blamed += [request for request, _ in recovery.note_success(batch[0])]
    return succeeded, blamed


@pytest.mark.parametrize("seed", range(40))
def test_exactly_the_poisonous_rows_are_blamed(seed):
    rng = random.Random(seed)
    requests = [Request(Prompt(text=""), [0]) for _ in range(rng.randint(50, 2500))]
    first = rng.randrange(len(requests) - 6)
    poisonous = set(requests[first : first + 6] if seed % 2 else rng.sample(requests, 3))

    succeeded, blamed = play(requests, poisonous.intersection)

    assert set(blamed) == poisonous
    assert sorted(request.id for request in succeeded + blamed) == [request.id for request in requests]


def test_the_last_row_of_a_resumed_job_is_blamed_only_if_the_engine_works():
    last = Request(Prompt(text=""), [0])
    assert play([last], lambda batch: last in batch, Prompt(text="")) == ([], [last])
    with pytest.raises(RunError, match="Gave up"):
        play([last], lambda batch: True, Prompt(text=""))


def test_an_engine_that_dies_on_everything_ends_the_job():
    with pytest.raises(RunError, match="Gave up after 9 tries"):
        play([Request(Prompt(text=""), [0]) for _ in range(100)], lambda batch: True)

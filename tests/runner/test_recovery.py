import random

import pytest

from omni_batch.errors import RunError
from omni_batch.records import Prompt
from omni_batch.runner.recovery import Recovery
from omni_batch.schedule import Task


def play(tasks, kills, max_restarts=8):
    """Run until every task has succeeded or been blamed. `kills` says whether a batch ends the engine."""
    recovery, succeeded, blamed = Recovery(max_restarts), [], []
    recovery.again.append(tasks)
    while recovery.has_work:
        batch = []
        while more := recovery.next_batch(lambda: None, is_idle=not batch):
            batch += more
        if kills(batch):
            recovery.note_loss("it died", batch, batch, was_loaded=True)
        else:
            succeeded += batch
            blamed += [task for task, _ in recovery.note_success()]
    return succeeded, blamed + [task for task, _ in recovery.note_success()]


@pytest.mark.parametrize("seed", range(40))
def test_exactly_the_poisonous_rows_are_blamed(seed):
    rng = random.Random(seed)
    tasks = [Task(Prompt(text=""), [0]) for _ in range(rng.randint(3, 2500))]
    poisonous = set(rng.sample(tasks, rng.randint(1, 2)))

    succeeded, blamed = play(tasks, poisonous.intersection)

    assert set(blamed) == poisonous
    assert sorted(task.id for task in succeeded + blamed) == [task.id for task in tasks]


def test_an_engine_that_dies_on_everything_ends_the_job():
    with pytest.raises(RunError, match="Gave up after 9 tries"):
        play([Task(Prompt(text=""), [0]) for _ in range(100)], lambda batch: True)

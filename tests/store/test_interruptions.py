"""The commit protocol, killed at every change that it makes to storage, against an unbroken run."""

import itertools
import os
import random
import threading
from dataclasses import replace

import pytest

from omni_batch.io.folder import Folder
from omni_batch.store import writer
from tests.jobs import answers, flush, output, pending, planned, segments, shards, work


class Killed(BaseException):
    pass


class MortalFolder(Folder):
    """Changes one file at a time, and none after the last of its steps."""

    def __init__(self, url, options, steps):
        super().__init__(url, options)
        self.steps = steps
        self.lock = threading.Lock()

    def step(self):
        with self.lock:
            self.steps -= 1
            if self.steps < 0:
                raise Killed

    def write_many(self, files):
        for name, data in files.items():
            self.step()
            super().write_many({name: data})

    def delete(self, names):
        for name in names:
            self.step()
            super().delete([name])


@pytest.fixture(autouse=True)
def busy_protocol(monkeypatch):
    monkeypatch.setattr(writer, "COMPACT_EVERY", 2)
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)  # the process dies here, not the machine


def interrupt_everywhere(tmp_path, storage, seed, total):
    chance = random.Random(seed)
    samples, format = chance.choice([1, 2]), ["parquet", "arrow"][seed % 2]
    flaky = set(chance.sample(range(total), total // 3))
    hopeless = set(sorted(flaky)[:1])
    first, second, third = chance.sample([1, 2, 3], 3)
    runs = [
        *((rows, flaky, False) for rows in shards(total, first)),
        *((rows, hopeless, True) for rows in shards(total, second)),
    ]

    def plan_in(name):
        path = f"{storage.get('path', tmp_path)}/{name}"
        return planned(tmp_path, total, output={**storage, "path": path, "format": format, "part_rows": 6})

    unbroken = plan_in("unbroken")
    work(unbroken, failing=hopeless, samples=samples)

    for steps in itertools.count():
        plan = plan_in(steps)
        mortal = replace(plan, folder=MortalFolder(plan.folder.url, storage.get("storage_options"), steps))
        order, durable, good = random.Random(seed), set(), set()
        try:
            for rows, failing, retry in runs:
                ledger = mortal.ledger(0)
                with ledger.writer(rows, retry) as sink:
                    todo = pending(ledger, rows, retry)
                    order.shuffle(todo)
                    for start in range(0, len(todo), 2):
                        batch = set(todo[start : start + 2])
                        sink.add(answers(batch, failing, samples))
                        flush(sink)
                        durable |= batch
                        good |= batch - failing
        except Killed:
            pass

        visible = [(row["id"], row["sample"]) for row in output(plan)]
        assert visible == sorted(set(visible))
        ledger = plan.ledger(0)
        missing, to_retry = pending(ledger, range(total)), pending(ledger, range(total), retry_errors=True)
        assert not durable & set(missing) and not good & set(to_retry)
        assert ledger.progress()[:2] == (total - len(missing), len(to_retry) - len(missing))

        computed = [
            index
            for rows in order.sample(shards(total, third), third)
            for index in work(plan, rows, hopeless, samples, retry_errors=True)
        ]
        assert sorted(computed) == to_retry
        assert output(plan) == output(unbroken)
        assert ledger.progress() == unbroken.ledger(0).progress()
        assert ledger.is_complete() and not segments(plan)
        if mortal.folder.steps >= 0:
            return steps


@pytest.mark.parametrize("seed", range(int(os.environ.get("OMNI_BATCH_TEST_SEEDS", 2))))
def test_killed_at_every_step(tmp_path, seed):
    assert interrupt_everywhere(tmp_path, {}, seed, total=10) > 20


def test_killed_at_every_step_on_s3(tmp_path, s3):
    assert interrupt_everywhere(tmp_path, s3, seed=4, total=3) > 8

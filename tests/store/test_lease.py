import json
import os
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from omni_batch.errors import JobError, RunError
from omni_batch.store import lease as leasing
from omni_batch.store.lease import leases
from tests.jobs import output, planned, segments, work


def beat_from_elsewhere(plan, at):
    record = {"pid": 1, "started": 0, "machine": "other", "host": "node7", "heartbeat": at, "status": {}}
    plan.folder.write(f".omni_batch/leases/{0:012}-{24:012}.other.json", json.dumps(record).encode())


def test_only_overlapping_rows_are_refused_and_only_while_held(tmp_path, storage):
    plan = planned(tmp_path, output=storage)
    with plan.lease(range(12)), plan.lease(range(12, 24)):
        with (
            pytest.raises(JobError, match=f"process {os.getpid()} .* rows 0 to 11"),
            plan.lease(range(5, 8)),
        ):
            pass
        assert [(held.rows, held.live) for held in leases(plan.folder)] == [
            (range(12), True),
            (range(12, 24), True),
        ]
    assert not leases(plan.folder)


def test_of_runners_starting_together_exactly_one_wins(tmp_path, storage):
    start, tried = threading.Barrier(3), threading.Barrier(3)

    def contend(plan):
        start.wait(60)
        try:
            with plan.lease(range(24)):
                tried.wait(60)
            return True
        except JobError:
            tried.wait(60)
            return False

    with ThreadPoolExecutor(3) as pool:
        assert sum(pool.map(contend, [planned(tmp_path, output=storage) for _ in range(3)])) == 1


def test_a_killed_runner_blocks_nobody_and_imported_nothing_heavy(tmp_path, monkeypatch):
    plan = planned(tmp_path)
    script = f"""
import os, pathlib, sys
import omni_batch.export.summary
from tests.jobs import planned
assert not {{"torch", "vllm", "datasets"}} & set(sys.modules)
with planned(pathlib.Path({str(tmp_path)!r})).lease(range(24)):
    os.kill(os.getpid(), 9)
"""
    root = __file__.rsplit("/", 3)[0]
    assert subprocess.run([sys.executable, "-c", script], cwd=root).returncode == -9
    monkeypatch.setattr(leasing, "LAPSE_S", 3600)
    assert [held.live for held in leases(plan.folder)] == [False]
    (tmp_path / "out/.omni_batch/tmp/half-written").touch()
    with plan.lease(range(24)):
        assert [held.pid for held in leases(plan.folder)] == [os.getpid()]
        assert "half-written" not in plan.folder.sizes(".omni_batch/tmp")


@pytest.mark.parametrize("clock_offset_s", [-3600, 0, 3600])
def test_a_silent_lease_from_another_host_lapses(tmp_path, storage, monkeypatch, clock_offset_s):
    monkeypatch.setattr(leasing, "LAPSE_S", 0.1)
    plan = planned(tmp_path, output=storage)
    beat_from_elsewhere(plan, time.time() + clock_offset_s)
    with plan.lease(range(24)):
        assert [held.pid for held in leases(plan.folder)] == [os.getpid()]


def test_a_beating_lease_from_another_host_is_respected(tmp_path, monkeypatch):
    plan = planned(tmp_path)
    beat_from_elsewhere(plan, time.time())
    monkeypatch.setattr(time, "sleep", lambda seconds: beat_from_elsewhere(plan, time.time()))
    with pytest.raises(JobError, match="node7"), plan.lease(range(24)):
        pass


def test_the_heartbeat_carries_the_status(tmp_path, monkeypatch):
    monkeypatch.setattr(leasing, "HEARTBEAT_S", 0.01)
    plan = planned(tmp_path)
    with plan.lease(range(24)) as held:
        held.report({"rows": 5})
        deadline = time.monotonic() + 60
        while not leases(plan.folder)[0].status and time.monotonic() < deadline:
            time.sleep(0.01)
        assert leases(plan.folder)[0].status == {"rows": 5}


def test_a_runner_that_wakes_after_a_takeover_commits_nothing(tmp_path, storage, monkeypatch):
    monkeypatch.setattr(leasing, "HEARTBEAT_S", 3600)
    frozen, successor = planned(tmp_path, output=storage), planned(tmp_path, output=storage)
    with frozen.lease(range(24)) as held:
        monkeypatch.setattr(leasing, "LAPSE_S", 0)
        with successor.lease(range(7)) as taken:
            with pytest.raises(RunError, match="no longer its own"):
                work(frozen)
            with pytest.raises(RunError):
                held.check()
            taken.check()
    assert not output(successor) and not segments(successor)

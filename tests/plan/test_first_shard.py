import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from omni_batch.errors import JobError
from omni_batch.plan import first_shard, make_plan
from omni_batch.plan.first_shard import turn_to_plan
from omni_batch.sources.formats.json import JsonReader
from tests.jobs import make_job, work


@pytest.fixture
def scans(monkeypatch, tmp_path):
    def slow(reader, limit):
        made.append(reader.name)
        time.sleep(1)
        return scan(reader, limit)

    made, scan = [], JsonReader.scan
    monkeypatch.setattr(JsonReader, "scan", slow)
    monkeypatch.setattr(first_shard, "POLL_S", 0.3)
    (tmp_path / "rows.jsonl").write_text('{"id": 1}\n' * 24)
    return made


def shard_jobs(root, output=None, **run):
    source = {"path": str(root / "rows.jsonl")}
    return [make_job(root, source=source, output=output, run={"shard": f"{n}/4", **run}) for n in range(4)]


def plan_together(jobs):
    with ThreadPoolExecutor(len(jobs)) as pool:
        return list(pool.map(lambda job: make_plan(job, lambda source: None), jobs))


@pytest.mark.parametrize("overwrite", [False, True])
@pytest.mark.parametrize("storage", ["disk", "s3"])
def test_shards_scan_once_between_them(tmp_path, scans, request, storage, overwrite):
    output = request.getfixturevalue("s3") if storage == "s3" else None
    plans = plan_together(shard_jobs(tmp_path, output, overwrite=overwrite))
    assert len(scans) == 1
    assert {(plan.digest, plan.source.num_rows) for plan in plans} == {(plans[0].digest, 24)}


def test_shards_scan_a_new_file_once_between_them(tmp_path, scans):
    source = {"path": str(tmp_path / "*.jsonl")}
    jobs = [make_job(tmp_path, source=source, run={"shard": f"{n}/4"}) for n in range(4)]
    work(make_plan(jobs[0], lambda source: None))
    (tmp_path / "more.jsonl").write_text('{"id": 2}\n' * 8)
    shares = [plan.shares()[-1] for plan in plan_together(jobs)]
    assert scans == ["rows.jsonl", "more.jsonl"]
    assert shares == [range(start, start + 2) for start in (24, 26, 28, 30)]


def test_one_shard_takes_over_from_one_that_died(tmp_path, scans):
    jobs = shard_jobs(tmp_path)
    holding, tell = os.pipe()
    if not (child := os.fork()):
        with turn_to_plan(jobs[0]):
            os.write(tell, b"!")
            time.sleep(0.5)
            os.kill(os.getpid(), signal.SIGKILL)
    os.read(holding, 1)
    assert [plan.source.num_rows for plan in plan_together(jobs[1:])] == [24] * 3
    assert len(scans) == 1
    os.waitpid(child, 0)


def test_a_foreign_folder_is_left_alone(tmp_path, scans):
    (tmp_path / "out").mkdir()
    (tmp_path / "out/notes.txt").touch()
    with pytest.raises(JobError, match="did not write"):
        plan_together(shard_jobs(tmp_path))
    assert os.listdir(tmp_path / "out") == ["notes.txt"]

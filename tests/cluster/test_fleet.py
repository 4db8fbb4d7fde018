"""Replicas and their units, on stand-ins."""

import json
from pathlib import Path

import pytest

import omni_batch
from omni_batch import JobError, RunError
from omni_batch.cli import _closing_words
from omni_batch.cluster import fleet
from omni_batch.cluster.replica import ReplicaLost
from omni_batch.plan import Plan
from omni_batch.status import describe, job_status
from omni_batch.store.lease import Busy
from tests.stand_in import Backend, StandInWorker


@pytest.fixture
def backend(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("model").mkdir()
    return Backend().install(monkeypatch)


def run(questions="abcdefgh", **cluster):
    stages = [{"name": name, "prompt": {"user": "{{ q }}"}} for name in "xy"]
    job = {"model": {"name": "model"}, "stages": stages, "output": {"path": "out"}}
    return omni_batch.run(
        job, source={"data": [{"q": q} for q in questions]}, cluster={"replicas": 2, **cluster}
    )


@pytest.mark.parametrize("replica", [0, 1])
@pytest.mark.parametrize("error", [RunError("no memory"), JobError("no memory"), ReplicaLost()], ids=repr)
def test_the_other_replica_finishes_and_the_summary_says_so(backend, replica, error):
    backend.start_errors = {replica: error}
    summary = run()
    assert [answer[0] for answer in summary.dataset().to_table()["y_generation"].to_pylist()] == list(
        "abcdefgh"
    )
    assert (summary["status"], summary["replicas_failed"]) == ("complete", 1)
    ((index, cause),) = map(dict.values, summary["replica_failures"])
    assert index == replica and (str(error) or "ended with status 1") in cause
    assert "1 of the replicas failed" in _closing_words(summary)


@pytest.mark.parametrize("kind", [RunError, JobError])
def test_when_none_can_start_the_cause_ends_the_job(backend, kind):
    backend.start_errors = {replica: kind("no such layer") for replica in (0, 1)}
    with pytest.raises(kind, match="no such layer"):
        run()


def test_first_rows_that_all_fail_are_not_blamed_on_a_replica_still_loading(backend, monkeypatch):
    monkeypatch.setattr(StandInWorker, "loaded", property(lambda _: False, lambda *_: None), raising=False)
    with pytest.raises(RunError, match="the first 100 rows all failed"):
        run([None] * 300 + ["refuse"])
    assert json.loads(Path("out/summary.json").read_text())["replicas_failed"] == 0


def test_a_slow_row_does_not_keep_its_replica_from_further_units(backend, monkeypatch):
    questions, poll, seen = ["slow", *map(str, range(39))], StandInWorker.poll, []

    def slow_poll(worker, *arguments, **options):
        """The slow row is answered last of all, and its worker does all the work."""
        held = [work for work in worker._waiting if work.prompt.messages[0]["content"] == "slow"]
        if held and len(backend.works) == len(questions) - 1:
            seen.append(job_status("out"))
        elif held and len(backend.works) < len(questions):
            worker._waiting.remove(*held)
            reports = poll(worker, *arguments, **options)
            worker._waiting += held
            return reports
        return poll(worker, *arguments, **options)

    monkeypatch.setattr(StandInWorker, "poll", slow_poll)
    backend.start_errors = {1: ReplicaLost()}
    assert run(questions, unit_rows=4)["status"] == "complete"
    assert backend.works[len(questions) - 1].prompt.messages[0]["content"] == "slow"
    assert [0, 4] in [worker["rows"] for worker in seen[0]["workers"]]
    assert "\n1 working" in describe(seen[0])


def test_a_unit_that_another_process_holds_is_done_once_it_lets_go(backend, monkeypatch):
    lease, refused = Plan.lease, []

    def refusing_once(plan, rows):
        if len(rows) == 2 and rows not in refused:
            refused.append(rows)
            raise Busy("held")
        return lease(plan, rows)

    monkeypatch.setattr(Plan, "lease", refusing_once)
    monkeypatch.setattr(fleet, "HEARTBEAT_S", 0.01)
    assert run(unit_rows=2)["rows_computed"] == 16 and len(refused) == 4


def test_lambdas_reach_the_replicas(backend):
    suffix = "!"
    summary = omni_batch.run(
        {"model": {"name": "model"}, "sampling": {"temperature": 0}, "cluster": {"replicas": 2}},
        source={"data": [{"q": q} for q in "abcd"]},
        prompt={"user": "{{ q }}", "function": lambda row: {"q": row["q"] + suffix}},
        output={"path": "out", "function": lambda row: row["q"] != "b"},
    )
    rows = summary.dataset().to_table().to_pylist()
    assert [(row["generation"][:2], row["filtered"]) for row in rows] == [(q + "!", q == "b") for q in "abcd"]

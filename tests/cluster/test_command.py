"""Shards from a scheduler, the choice of cluster, and sweeps."""

import json
import random
import subprocess
import sys
import threading

import pytest

import omni_batch
from omni_batch import JobError
from omni_batch.cluster.sweep import swept_jobs
from omni_batch.config.load import load_job
from omni_batch.plan import make_plan
from tests.cluster.jobs import run
from tests.jobs import work


def array(index, first, last, count):
    values = {"ID": index, "MIN": first, "MAX": last, "COUNT": count}
    return {f"SLURM_ARRAY_TASK_{key}": str(value) for key, value in values.items()}


@pytest.mark.parametrize(
    ("environment", "shard", "expected"),
    [
        (array(3, 0, 7, 8), "auto", "3/8"),
        (array(8, 1, 8, 8), "auto", "7/8"),
        (array(7, 3, 7, 2), "auto/8", "7/8"),
        ({"JOB_COMPLETION_INDEX": "0"}, "auto/4", "0/4"),
        (array(3, 0, 7, 8), "0/1", "0/1"),
        (array(7, 3, 7, 2), "auto", None),
        ({"JOB_COMPLETION_INDEX": "2"}, "auto", None),
        ({"JOB_COMPLETION_INDEX": "4"}, "auto/4", None),
        ({}, "auto/4", None),
    ],
)
def test_shards_come_from_the_scheduler(job, monkeypatch, environment, shard, expected):
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    if expected:
        assert load_job(job, [f"run.shard={shard}"]).run.shard == expected
    else:
        with pytest.raises(JobError, match=r"run\.shard"):
            load_job(job, [f"run.shard={shard}"])


@pytest.mark.parametrize("text", ["cluster: slurm", "cluster: {kind: slurm, tasks: 3}"])
def test_the_command_overrules_the_files_cluster(job, text):
    job.write_text(f"{job.read_text()}{text}\n")
    assert load_job(job).cluster.kind == "slurm"
    assert load_job(job, ["cluster.tasks=5"]).cluster.model_dump(include={"kind", "tasks"}) == {
        "kind": "slurm",
        "tasks": 5,
    }
    assert load_job(job, ["cluster=local"]).cluster.kind == "local"
    assert load_job(job, overrides={"cluster": "ray", "cluster.replicas": 2}).cluster.kind == "ray"


def test_each_combination_of_a_sweep_gets_its_own_folder(job, output):
    jobs = swept_jobs([f"job={job}", "sampling.seed=range(2)", "prompt.text='a, {{ n }}','a; {{ n }}'"])
    found = [(each.stages[0].sampling["seed"], each.stages[0].prompt.text) for each in jobs]
    assert found == [(seed, text) for seed in (0, 1) for text in ("a, {{ n }}", "a; {{ n }}")]
    names = {each.output.path.removeprefix(f"{output}/") for each in jobs}
    assert len(names) == 4 and not set("/= {") & set("".join(names))


def test_a_sweep_keeps_paths_that_differ_already(job):
    jobs = swept_jobs([f"job={job}", "sampling.seed=1,2", "output.path=out/${sampling.seed}"])
    assert [each.output.path for each in jobs] == ["out/1", "out/2"]


def test_a_sweep_loads_its_model_once_and_the_last_shard_completes_each_job(job, output):
    status, text = run(job, "-m", "source.limit=5", "sampling.max_tokens=1,2", "run.shard=1/2,0/2")
    assert status == 0
    assert [line.split(":")[0] for line in text.splitlines() if "of 5 rows" in line] == [
        "incomplete",
        "complete",
    ] * 2
    for tokens in (1, 2):
        summary = json.loads((output / f"sampling.max_tokens-{tokens}/summary.json").read_text())
        assert summary["tokens"]["output"] == 5 * tokens
    logs = "".join(log.read_text() for log in output.rglob("*.log"))
    assert logs.count("Initializing a V1 LLM engine") == 1


def test_a_wrong_combination_stops_a_sweep_before_it_starts(job, output):
    command = [sys.executable, "-X", "importtime", "-m", "omni_batch", "-m", f"job={job}", "cluster=ray"]
    result = subprocess.run([*command, "run.max_error_rate=0.5,7"], capture_output=True, text=True)
    assert result.returncode == 2 and "run.max_error_rate" in result.stderr and not output.exists()
    assert not {"torch", "ray"} & {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}


def test_a_requeued_slurm_job_does_not_overwrite_again(job, output, monkeypatch):
    work(make_plan(load_job(job), lambda source: None))
    (output / "report.html").touch()  # these made-up rows have too few columns for one
    monkeypatch.setenv("SLURM_RESTART_COUNT", "1")
    status, text = run(job, "run.overwrite=true")
    assert status == 0 and "run.overwrite: ignored" in text
    assert json.loads((output / "summary.json").read_text())["rows_computed"] == 0


def test_a_function_that_cannot_reach_other_processes_is_refused(job, output):
    lock = threading.Lock()
    with pytest.raises(JobError, match=r"<lambda> cannot be sent"):
        omni_batch.run(job, output={"function": lambda row: lock.locked()}, cluster={"replicas": 2})
    table = random.Random(0).randbytes(200_000)
    with pytest.raises(JobError, match=r"Slurm can carry 127"):
        omni_batch.run(job, output={"function": lambda row: bool(table)}, cluster="slurm")
    assert not output.exists()

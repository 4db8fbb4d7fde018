"""Replicas on this machine, with real engines."""

import json
import os
import signal
import subprocess
import sys

import psutil
import pytest

from omni_batch.io.folder import Folder
from omni_batch.status import job_status
from omni_batch.store.lease import leases
from tests.cluster.jobs import (
    ROWS,
    assert_each_row_once,
    at_work,
    ended,
    is_gone,
    run,
    started,
    summary,
    wait_for,
)


def test_replicas_stop_on_a_signal_and_resume_in_other_units(job, output):
    with started(job, "cluster.replicas=2", "cluster.unit_rows=40") as process:
        holder = wait_for(lambda: at_work(output), process)[0]
        family, replicas = process.children(recursive=True), process.children()
        cores = [set(replica.cpu_affinity()) for replica in replicas]
        caches = {replica.environ()["VLLM_CACHE_ROOT"] for replica in replicas}
        live = job_status(str(output))
        process.send_signal(signal.SIGTERM)
        assert ended(process)[0] == 75
    assert (len(replicas), len(caches)) == (2, 1)
    assert cores[0].isdisjoint(cores[1]) or len(os.sched_getaffinity(0)) < 2
    assert live["status"] == "running"
    assert holder.pid in [worker["pid"] for worker in live["workers"]]
    wait_for(lambda: all(map(is_gone, family)))
    stopped = summary(output)
    assert stopped["status"] == job_status(str(output))["status"] == "stopped"
    assert 0 < stopped["rows"] == stopped["rows_computed"] < ROWS

    # From Python, in a script with no `__main__` guard.
    script = job.with_name("script.py")
    script.write_text(
        f"import omni_batch\nomni_batch.run({str(job)!r}, cluster={{'replicas': 2, 'unit_rows': 15}})"
    )
    shown = subprocess.run([sys.executable, script], capture_output=True, text=True, check=True).stderr
    assert_each_row_once(output)
    assert summary(output)["rows_computed"] == ROWS - stopped["rows"]
    assert summary(output)["timings"]["rows_per_s"] > 0
    assert shown and all(f"/{ROWS} rows" in line for line in shown.splitlines())
    logs = sorted((output / ".omni_batch/logs").iterdir())
    assert [log.name.split("-")[5] for log in logs] == ["0", "0", "1", "1"]
    assert all(log.read_text().count("Initializing a V1 LLM engine") <= 1 for log in logs)

    for cluster in ("cluster.replicas=2", "cluster=ray", "cluster=slurm"):
        assert run(job, cluster)[0] == 0
        assert summary(output)["rows_computed"] == 0
    assert sorted((output / ".omni_batch/logs").iterdir()) == logs


def test_replicas_keep_to_their_shard_and_do_not_outlive_the_runner(job, output):
    arguments = ("cluster.replicas=2", "run.shard=1/2")
    with started(job, *arguments) as process:
        wait_for(
            lambda: len(process.children(recursive=True)) >= 6, process
        )  # two replicas, workers and guards
        family = process.children(recursive=True)
        for member in family:
            if member.ppid() != process.pid and member.children():
                member.suspend()  # the workers, which then need not load a model
        assert [worker["rows"] for worker in job_status(str(output))["workers"]] == [[60, 90], [90, 120]]
        status, text = run(job, *arguments)
        assert status == 2 and "is working on rows" in text
        process.kill()
        wait_for(lambda: all(map(is_gone, family)))
    command = [sys.executable, "-m", "omni_batch", "status", str(output), "--json"]
    found = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    assert found["status"] == "stalled"
    assert [worker["stalled"] for worker in found["workers"]] == ["its process has died"] * 2


@pytest.mark.parametrize(
    ("harm", "cause"), [(signal.SIGKILL, "killed by SIGKILL"), (signal.SIGSTOP, "no sign of life")]
)
def test_a_lost_replica_is_replaced_a_bounded_number_of_times(job, output, harm, cause):
    arguments = ("cluster.replicas=2", "cluster.silence_timeout_s=6", "run.max_restarts=1", "source.limit=8")
    harmed, spared = [], []

    def next_victim():
        """Any replica but the first that was seen, once it has taken a unit."""
        holders = [held.pid for held in leases(Folder(str(output)))]
        spared.extend(holders[: 1 - len(spared)])
        return next((pid for pid in holders if pid not in harmed + spared), None)

    # Units of one row, so that some are left for a successor while the spared replica's engine loads.
    with started(job, *arguments, "cluster.unit_rows=1") as process:
        for _ in range(2):
            harmed.append(wait_for(next_victim, process))
            psutil.Process(harmed[-1]).send_signal(harm)
        status, text = ended(process)
    assert status == 0 and cause in text and "Gave up after 2 tries" in text
    assert [summary(output)[key] for key in ("status", "rows", "replicas_failed")] == ["complete", 8, 1]
    assert not any(map(psutil.pid_exists, harmed))

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from omni_batch import JobError
from omni_batch.cluster import devices
from omni_batch.cluster.ray import size_replicas
from omni_batch.config.load import load_job
from tests.cluster.jobs import assert_each_row_once

# A Ray head probes cloud metadata addresses, so it runs only where there is nothing but loopback.
OFF_THE_NETWORK = ["unshare", "-n"]


def test_a_killed_node_and_a_frozen_one_cost_no_row_and_double_none(job, monkeypatch):
    if not shutil.which("unshare") or subprocess.run([*OFF_THE_NETWORK, "true"]).returncode:
        pytest.skip("`unshare -n` is not permitted here, and Ray must be kept off the network")
    monkeypatch.setenv("HOME", str(job.parent))  # where Ray keeps the token of a new cluster
    command = [*OFF_THE_NETWORK, sys.executable, "-m", "tests.cluster.ray_scenario", str(job)]
    subprocess.run(command, cwd=Path(__file__).parents[2], check=True)
    assert_each_row_once(job.with_name("killed"))
    assert_each_row_once(job.with_name("frozen"))


def test_replicas_are_sized_by_the_nodes_and_the_parallelism(job, monkeypatch):
    monkeypatch.setattr(devices, "engine_runs_on_cpu", lambda: False)
    nodes = [{"CPU": 4.0}, {"CPU": 96.0, "GPU": 8.0}, {"CPU": 48.0, "GPU": 5.0}, {"CPU": 8.0, "GPU": 1.0}]
    paired = load_job(job, ["engine.tensor_parallel_size=2"])
    assert size_replicas(paired, nodes) == (6, {"CPU": 24, "GPU": 2})
    assert size_replicas(load_job(job, ["cluster.replicas=3"]), nodes[:1]) == (3, {"CPU": 4, "GPU": 1})
    with pytest.raises(JobError, match="no Ray node has the 16 GPUs"):
        size_replicas(load_job(job, ["engine.tensor_parallel_size=16"]), nodes)

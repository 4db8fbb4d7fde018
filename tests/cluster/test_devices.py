import os

import pytest

from omni_batch import JobError
from omni_batch.cluster import devices
from omni_batch.cluster.devices import local_shares, replica_environment
from omni_batch.config.load import load_job


@pytest.fixture
def on_gpus(monkeypatch):
    monkeypatch.setattr(devices, "engine_runs_on_cpu", lambda: False)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "7,5,3,1,GPU-ab")


@pytest.mark.parametrize(
    ("arguments", "rows", "expected"),
    [
        ([], 100, ["7", "5", "3", "1", "GPU-ab"]),
        ([], 2, ["7", "5"]),
        (["engine.tensor_parallel_size=2"], 100, ["7,5", "3,1"]),
        (["engine.tensor_parallel_size=2", "engine.pipeline_parallel_size=2"], 100, []),
        (["cluster.replicas=3"], 100, ["7", "5", "3"]),
        (["engine.device_ids=[1]"], 100, []),
    ],
)
def test_gpus_are_divided_between_replicas(job, on_gpus, arguments, rows, expected):
    shares = local_shares(load_job(job, arguments), rows)
    assert [replica_environment(share, "0/1")["CUDA_VISIBLE_DEVICES"] for share in shares] == expected


def test_more_replicas_than_gpus_are_refused(job, on_gpus, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,-1,2")
    with pytest.raises(JobError, match=r"cluster\.replicas: 2 replicas need 2 GPUs, and 1 are visible"):
        local_shares(load_job(job, ["cluster.replicas=2"]), 100)


def test_no_two_replicas_of_a_job_share_a_cache_or_a_port(job, on_gpus, monkeypatch):
    monkeypatch.setenv("VLLM_PORT", "8000")
    monkeypatch.setenv("TRITON_CACHE_DIR", "/shared/triton")
    shares = local_shares(load_job(job), 100)
    environments = [replica_environment(share, shard) for share in shares for shard in ("0/2", "1/2")]
    for name in ("VLLM_CACHE_ROOT", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR"):
        assert len({environment[name] for environment in environments}) == 10
    assert not any("VLLM_PORT" in environment for environment in environments)


def test_cpu_replicas_get_disjoint_cores(job, monkeypatch):
    monkeypatch.setattr(devices, "engine_runs_on_cpu", lambda: True)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0, 1, 2, 3, 8, 9, 10})
    assert local_shares(load_job(job), 100) == []
    shares = local_shares(load_job(job, ["cluster.replicas=3"]), 100)
    assert [share.pinned for share in shares] == [(0, 1), (2, 3), (8, 9, 10)]

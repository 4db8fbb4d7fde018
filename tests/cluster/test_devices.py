import os
import socket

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
    assert [replica_environment(share)["CUDA_VISIBLE_DEVICES"] for share in shares] == expected


@pytest.mark.parametrize(
    ("arguments", "rows", "expected", "per_gpu"),
    [
        (["cluster.replicas=2"], 100, ["4", "6"], "1"),
        (["cluster.replicas=3"], 100, ["4", "6", "4"], "2"),
        (["cluster.replicas=6"], 100, ["4", "6"] * 3, "3"),
        (["cluster.replicas=6"], 2, ["4", "6"], "1"),
        (["cluster.replicas=2", "engine.tensor_parallel_size=2"], 100, ["4,6", "4,6"], "2"),
    ],
)
def test_more_replicas_than_gpus_share_them(job, on_gpus, monkeypatch, arguments, rows, expected, per_gpu):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,6")
    environments = list(map(replica_environment, local_shares(load_job(job, arguments), rows)))
    assert [environment["CUDA_VISIBLE_DEVICES"] for environment in environments] == expected
    assert {environment["OMNI_BATCH_PER_GPU"] for environment in environments} == {per_gpu}


def test_an_engine_wider_than_the_gpus_is_refused(job, on_gpus, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,-1,2")
    with pytest.raises(JobError, match=r"cluster\.replicas: each replica needs 2 GPUs, and 1 are visible"):
        local_shares(load_job(job, ["cluster.replicas=2", "engine.tensor_parallel_size=2"]), 100)


def test_replicas_share_a_cache_on_one_node_only_and_no_port(job, on_gpus, monkeypatch):
    monkeypatch.setenv("VLLM_PORT", "8000")
    monkeypatch.setenv("TRITON_CACHE_DIR", "/shared/triton")
    environments = []
    for node in ("one", "two"):
        monkeypatch.setattr(socket, "gethostname", lambda node=node: node)
        environments += map(replica_environment, local_shares(load_job(job), 100))
    for name in ("VLLM_CACHE_ROOT", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR"):
        assert len({environment[name] for environment in environments}) == 2
    assert not any("VLLM_PORT" in environment for environment in environments)


def test_cpu_replicas_get_disjoint_cores(job, monkeypatch):
    monkeypatch.setattr(devices, "engine_runs_on_cpu", lambda: True)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0, 1, 2, 3, 8, 9, 10})
    assert local_shares(load_job(job), 100) == []
    shares = local_shares(load_job(job, ["cluster.replicas=3"]), 100)
    assert [share.pinned for share in shares] == [(0, 1), (2, 3), (8, 9, 10)]

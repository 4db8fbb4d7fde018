import pytest

from tests.cluster.jobs import write_job


@pytest.fixture
def job(tmp_path, tiny_model, monkeypatch):
    monkeypatch.setenv("VLLM_CACHE_ROOT", str(tmp_path / "cache"))
    return write_job(tmp_path, tiny_model)


@pytest.fixture
def output(tmp_path):
    return tmp_path / "out"

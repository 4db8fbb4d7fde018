import pytest

from tests.cluster.jobs import write_job


@pytest.fixture
def job(tmp_path, tmp_path_factory, tiny_model, monkeypatch):
    # One for all tests, or vLLM inspects the model's class again in each.
    monkeypatch.setenv("VLLM_CACHE_ROOT", str(tmp_path_factory.getbasetemp() / "cache"))
    return write_job(tmp_path, tiny_model)


@pytest.fixture
def output(tmp_path):
    return tmp_path / "out"

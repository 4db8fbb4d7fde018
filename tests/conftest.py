import itertools
import os

import pytest

import omni_batch
from omni_batch.hardware import engine_runs_on_cpu
from tests import preloaded
from tests.s3 import s3, s3_endpoint  # noqa: F401

# Set before anything imports vLLM or botocore, so that nothing but model downloads leaves loopback.
os.environ.update(
    VLLM_HOST_IP="127.0.0.1",
    VLLM_NO_USAGE_STATS="1",
    GLOO_SOCKET_IFNAME="lo",
    HF_HUB_DISABLE_TELEMETRY="1",
    OMP_NUM_THREADS="1",  # tests run several processes at once, and OpenMP threads spin while they wait
    AWS_ACCESS_KEY_ID="testing",
    AWS_SECRET_ACCESS_KEY="testing-secret",
    AWS_DEFAULT_REGION="us-east-1",
    AWS_EC2_METADATA_DISABLED="true",
)

# These need the official release. Tests elsewhere that are marked `release` run in both lanes.
collect_ignore = ["release"] if engine_runs_on_cpu() else []


@pytest.fixture(scope="session", autouse=True)
def quick_workers():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("omni_batch.worker.process.start_child", preloaded.start_child)
        yield


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """The folder of a two-layer random Llama with a chat template and one token a byte."""
    from omni_batch.doctor.models import save_tiny_llama

    return save_tiny_llama(tmp_path_factory.mktemp("tiny-llama"))


@pytest.fixture(scope="module")
def shared_engine():
    """A module's jobs reuse one engine for as long as their `model` and `engine` stay the same."""
    with omni_batch.keep_engine():
        yield


@pytest.fixture
def run_rows(tmp_path, shared_engine):
    """Run a job into a new folder, and return its output rows. `run_rows.summary` is the latest summary."""

    def run(job, data=None, **overrides):
        output = {"path": tmp_path / f"out-{next(numbers)}", **overrides.pop("output", {})}
        source = {} if data is None else {"source.data": data}
        run.summary = omni_batch.run(job, output=output, **source, **overrides)
        return run.summary.dataset().to_table().to_pylist()

    numbers = itertools.count()
    return run


@pytest.fixture(scope="module")
def watched(tmp_path_factory):
    """The module's workers are those of watched_worker.py. Gives the folder of their record."""
    from omni_batch.worker.process import Worker

    folder = tmp_path_factory.mktemp("watched")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Worker, "module", "tests.watched_worker")
        patch.setenv("WATCHED_FOLDER", str(folder))
        yield folder


@pytest.fixture(params=["local", "s3"])
def storage(request) -> dict:
    """Settings for a job's `output`, on each kind of storage."""
    return request.getfixturevalue("s3") if request.param == "s3" else {}

"""Starts that fail or take long."""

import pytest
from huggingface_hub import constants

from omni_batch.backend.messages import EngineSpec, Launch, StageSettings
from omni_batch.backend.protocol import BackendLost
from omni_batch.config import Limits, RunConfig, Stage
from omni_batch.errors import JobError, RunError
from omni_batch.worker import environment
from omni_batch.worker.diagnosis import Diagnosis
from omni_batch.worker.process import Worker

CORE = "(EngineCore pid=7) ERROR 01-04 17:52:54 [core.py:1100] "
ECHOES = [
    "(EngineCore pid=7) Exception: WorkerProc initialization failed due to an exception.",
    "(EngineCore pid=7) WARNING 01-04 17:52:55 [utils.py:9] ImportError: an optional kernel is missing",
    "    raise RuntimeError(",
    "RuntimeError: Engine core initialization failed. See root cause above. Failed core proc(s): {}",
]


def diagnosed(line):
    diagnosis = Diagnosis()
    for each in [CORE + "Traceback (most recent call last):", CORE + line, *ECHOES]:
        diagnosis.read(each + "\n")
    return diagnosis.failed_start()


@pytest.mark.parametrize(
    ("line", "kind", "advice"),
    [
        (
            "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB.",
            RunError,
            "smaller or quantized",
        ),
        (
            "ValueError: Free memory on device cuda:0 (3.1/79.2 GiB) on startup is less",
            RunError,
            "using the GPU",
        ),
        (
            "RuntimeError: The NVIDIA driver on your system is too old (found 12020).",
            RunError,
            "Update the driver",
        ),
        (
            "ValueError: Model architectures ['X'] are not supported for now.",
            JobError,
            "does not support the model",
        ),
        (
            "omni_batch.errors.JobError: embeddings: vLLM cannot give layers [3].",
            JobError,
            "cannot give layers",
        ),
        ("KeyError: 'model.layers.0.mlp.weight'", RunError, "could not start"),
    ],
)
def test_the_root_cause_is_reported_with_advice(line, kind, advice):
    error = diagnosed(line)
    assert type(error) is kind and advice in str(error) and line.partition(": ")[2] in str(error)


@pytest.mark.parametrize(
    "line",
    [
        "httpx.ReadTimeout: The read operation timed out",
        "zmq.error.ZMQError: Address already in use",
        "Killed",
    ],
)
def test_a_start_that_may_succeed_next_time_is_tried_again(line):
    assert diagnosed(line) is None


def test_a_start_that_was_killed_is_not_blamed_on_an_earlier_exception():
    diagnosis = Diagnosis()
    diagnosis.read(CORE + "ImportError: an optional kernel is missing")
    diagnosis.read(ECHOES[-1].replace("{}", "{'EngineCore': -9}"))
    assert diagnosis.failed_start() is None


DOWNLOADER = """
import os, pathlib, time
blobs = pathlib.Path(os.environ["CACHE"], "models--lab--large/blobs")
blobs.mkdir(parents=True)
with open(blobs / "weights.incomplete", "wb", buffering=0) as file:
    for _ in range(60):
        file.write(os.urandom(1 << 16))
        time.sleep(0.1)
print("downloaded")
time.sleep(600)
"""


def test_the_start_up_limit_counts_from_the_last_progress_of_a_download(tmp_path, monkeypatch):
    (tmp_path / "downloader.py").write_text(DOWNLOADER)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("CACHE", str(tmp_path))
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(Worker, "module", "downloader")
    stage, printed = Stage(model={"name": "lab/large"}, prompt={"text": "any"}), []
    launch = Launch(
        EngineSpec.of(stage), StageSettings(stage, frozenset(), Limits()), [], 1, 1 << 33, 1 << 30
    )
    worker = Worker(launch, RunConfig(startup_timeout_s=3), printed.append)

    with pytest.raises(BackendLost, match="did nothing for 3 s"):
        worker.wait_for_widths()

    worker.close()
    assert printed == ["downloaded\n"]


@pytest.mark.parametrize(
    ("cores", "gib", "expected"), [(64, 1000, 32), (64, 32, 7), (8, 1000, 5), (64, 2, 1)]
)
def test_the_render_pool_fits_the_cores_and_the_memory(monkeypatch, cores, gib, expected):
    monkeypatch.setattr(environment, "granted_cores", lambda: cores)
    monkeypatch.setattr(environment, "engine_runs_on_cpu", lambda: False)
    assert environment.render_processes(gib << 30) == expected

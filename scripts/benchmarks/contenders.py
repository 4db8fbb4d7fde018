"""Each contender's way to run one job over several files of rows, which are timed one by one."""

import json
import os
import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

import pyarrow.parquet as pq
from benchmarks.measure import measure, run_omni_batch

from omni_batch.backend.messages import EngineSpec
from omni_batch.config.load import ROOT, load_job
from omni_batch.hardware import engine_runs_on_cpu, granted_cores, granted_memory_bytes
from omni_batch.worker.environment import ALLOCATOR

LABELS = {
    "cli": "omni_batch",
    "api": "omni_batch.run",
    "tuned": "vLLM, tuned",
    "ray": "Ray Data LLM",
    "sbert": "sentence-transformers",
    "shipped": "vLLM as shipped",
}
OWN_PROCESS = "VLLM_ENABLE_V1_MULTIPROCESSING"
_MODULES = {"api": "from_python", "ray": "ray_data", "sbert": "sbert"}
# Ray asks cloud metadata addresses who it is, so it runs where there is only loopback.
_LOOPBACK_ONLY = ["unshare", "--net", "--map-root-user", "sh", "-c", 'ip link set lo up && exec "$@"', "-"]

# `seconds` after start-up, and each row's token ids in `prompts` and `answers`.
Run = dict[str, Any]


def run_contender(name: str, job: dict[str, Any], files: list[Path], own_process: bool = False) -> list[Run]:
    """A run for each file. With `own_process`, a CPU's engine gets a process of its own, as a GPU's does."""
    folder, environment = files[0].parent, dict(os.environ)
    if own_process and engine_runs_on_cpu():
        path = os.pathsep.join([*sys.path, str(ROOT / "tests/release/platform")])
        environment |= {OWN_PROCESS: "1", "PYTHONPATH": path, "VLLM_CPU_OMP_THREADS_BIND": "nobind"}
    if name in ("cli", "api"):
        job = job | {"output": {"include": ["prompt_token_ids", "output_token_ids"]}}
    elif name != "shipped" and engine_runs_on_cpu():
        tuning = {"enforce_eager": True, "block_size": 32, "dtype": our_dtype(job)}
        job = job | {"engine": tuning | job["engine"]}
        environment |= {"GLIBC_TUNABLES": ALLOCATOR, "OMP_NUM_THREADS": str(granted_cores())}
        environment.setdefault(
            *(("VLLM_CPU_NUM_OF_RESERVED_CPU", "0") if name == "ray" else (OWN_PROCESS, "0"))
        )
    if name == "cli":
        return _from_the_command_line(job, files, environment)

    file, result = folder / f"{name}.job", folder / f"{name}.result"
    file.write_text(json.dumps(job))
    module = f"benchmarks.{_MODULES.get(name, 'plain_vllm')}"
    command = [sys.executable, "-m", module, str(file), str(result), *map(str, files)]
    if name == "ray":
        command = [*_LOOPBACK_ONLY, *command]
        environment |= {"HF_HUB_OFFLINE": "1", "RAY_USAGE_STATS_ENABLED": "0"}
    measured = measure(command, folder / f"{name}.log", environment)
    return [run | {"peak_mb": measured.peak_mb} for run in json.loads(result.read_text())]


def token_ids(output: Path) -> Run:
    rows = pq.read_table(output / "data")
    answers = rows["output_token_ids"].to_pylist() if "output_token_ids" in rows.column_names else None
    return {"prompts": rows["prompt_token_ids"].to_pylist(), "answers": answers or [[]] * len(rows)}


def _from_the_command_line(job: dict[str, Any], files: list[Path], environment: dict[str, str]) -> list[Run]:
    """It renders while the model loads, so start-up is taken from a one-row job, not from its own clock."""
    output = files[0].parent / "cli"

    def run(file: Path, **source: int) -> Any:
        return run_omni_batch(
            job | {"source": {"path": str(file), **source}}, output, environment=environment
        )

    single, summary = run(files[0], limit=1)
    startup_s, runs = single.seconds - summary["timings"]["compute_s"], []
    for file in files:
        whole, summary = run(file)
        seconds = max(whole.seconds - startup_s, summary["timings"]["compute_s"])
        figures = {"startup_s": startup_s, "peak_mb": whole.peak_mb, "engine": summary["engine"]}
        runs.append({"seconds": seconds, **figures, **token_ids(output)})
    return runs


def our_dtype(job: dict[str, Any]) -> str:
    """Where we choose float32 for the CPU's sake, anyone who tunes vLLM would too."""
    with redirect_stdout(sys.stderr):  # vLLM logs to the stream that it finds on import
        from omni_batch.engine.arguments import vllm_config

    (stage,) = load_job(job | {"source": {"path": "unused"}, "output": {"path": "unused"}}).stages
    kept = dict(os.environ)  # making a config for a CPU sets variables that no contender should inherit
    config = vllm_config(EngineSpec.of(stage), 1, granted_memory_bytes())
    os.environ.clear()
    os.environ.update(kept)
    return str(config.model_config.dtype).removeprefix("torch.")

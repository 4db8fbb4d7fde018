"""omni_batch, plain vLLM and Ray Data LLM in turn, on the same rows, model and engine limits."""

import argparse
import json
import os
import statistics
import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

import pyarrow.parquet as pq
from benchmarks.chart import write_chart
from benchmarks.measure import measure, run_from_python, run_omni_batch
from benchmarks.workloads import HEADLINE, TEXT, VISION, WORKLOADS, job_of, one_layer_model, write_rows
from huggingface_hub import snapshot_download

from omni_batch.backend.messages import EngineSpec
from omni_batch.config.load import ROOT, load_job
from omni_batch.hardware import engine_runs_on_cpu, granted_cores, granted_memory_bytes
from omni_batch.worker.environment import ALLOCATOR

CONTENDERS = {
    "omni": "omni_batch",
    "api": "omni_batch.run",
    "tuned": "vLLM, tuned",
    "shipped": "vLLM as shipped",
    "ray": "Ray Data LLM",
}
OURS = ("omni", "api")
OWN_PROCESS = "VLLM_ENABLE_V1_MULTIPROCESSING"
# Ray asks cloud metadata addresses who it is, so it runs where there is only loopback.
LOOPBACK_ONLY = ["unshare", "--net", "--map-root-user", "sh", "-c", 'ip link set lo up && exec "$@"', "-"]


def run_ours(contender: str, job: dict[str, Any], folder: Path) -> dict[str, Any]:
    """It renders while the model loads, so start-up is taken from a one-row job, not from its own clock."""
    job = job | {"output": {"include": ["prompt_token_ids", "output_token_ids"]}}
    run = run_from_python if contender == "api" else run_omni_batch
    single, summary = run(job | {"source": job["source"] | {"limit": 1}}, folder / contender)
    startup_s = single.seconds - summary["timings"]["compute_s"]
    whole, summary = run(job, folder / contender)
    rows = pq.read_table(folder / contender / "data").to_pylist()
    return {
        "seconds": max(whole.seconds - startup_s, summary["timings"]["compute_s"]),
        "whole_s": whole.seconds,
        "peak_mb": whole.peak_mb,
        "one_row_s": single.seconds,
        "engine_waited": summary["timings"]["engine_waited"],
        "prompts": [row["prompt_token_ids"] for row in rows],
        "answers": [row.get("output_token_ids", []) for row in rows],
    }


def our_dtype(job: dict[str, Any]) -> str:
    """Where we choose float32 for the CPU's sake, anyone who tunes vLLM would too."""
    with redirect_stdout(sys.stderr):  # vLLM logs to the stream that it finds on import
        from omni_batch.engine.arguments import vllm_config

    (stage,) = load_job(job | {"output": {"path": "unused"}}).stages
    config = vllm_config(EngineSpec.of(stage), 1, granted_memory_bytes())
    return str(config.model_config.dtype).removeprefix("torch.")


def run_other(contender: str, job: dict[str, Any], folder: Path) -> dict[str, Any]:
    environment = dict(os.environ)
    if contender != "shipped" and engine_runs_on_cpu():
        tuning = {"enforce_eager": True, "block_size": 32, "dtype": our_dtype(job)}
        job = job | {"engine": tuning | job["engine"]}
        environment |= {"GLIBC_TUNABLES": ALLOCATOR, "OMP_NUM_THREADS": str(granted_cores())}
        layout = {OWN_PROCESS: os.environ.get(OWN_PROCESS, "0")}
        environment |= layout if contender == "tuned" else {"VLLM_CPU_NUM_OF_RESERVED_CPU": "0"}
    file, result = folder / f"{contender}.job", folder / f"{contender}.result"
    file.write_text(json.dumps(job))
    command = [sys.executable, "-m", "benchmarks.plain_vllm", str(file), str(result)]
    if contender == "ray":
        command = [*LOOPBACK_ONLY, *command[:2], "benchmarks.ray_data", *command[3:]]
        environment |= {"HF_HUB_OFFLINE": "1", "RAY_USAGE_STATS_ENABLED": "0"}
    measured = measure(command, folder / f"{contender}.log", environment)
    return json.loads(result.read_text()) | {"whole_s": measured.seconds, "peak_mb": measured.peak_mb}


def run_workload(name: str, options: argparse.Namespace) -> dict[str, Any]:
    workload, folder = WORKLOADS[name], options.folder.resolve() / name
    folder.mkdir(parents=True, exist_ok=True)
    write_rows(name, folder / "rows.parquet", options.scale, options.seed)
    model = {VISION: options.vision_model, TEXT: options.text_model}.get(workload.model, workload.model)
    if not Path(model).exists():
        model = snapshot_download(
            model, allow_patterns=["*.json", "*.txt", "*.jinja", "*.model", "*.safetensors"]
        )
    if workload.one_layer:
        model = one_layer_model(model, folder / "model")
    engine = {key: value for key, value in (workload.engine | options.engine).items() if value is not None}
    job = job_of(workload, model, engine, folder / "rows.parquet")

    runs = {}
    with_api = ["api"] if "api" in options.contenders else []
    for contender in options.contenders if name in HEADLINE else ["omni", *with_api, "tuned"]:
        runs[contender] = (run_ours if contender in OURS else run_other)(contender, job, folder)
    first = next(iter(runs.values()))
    results = {}
    for contender, run in runs.items():
        pairs = list(zip(run["answers"], first["answers"], strict=True))
        results[contender] = {
            key: value for key, value in run.items() if key not in ("prompts", "answers")
        } | {
            "rows": len(pairs),
            "rows_per_s": len(pairs) / run["seconds"],
            "same_prompts": run["prompts"] == first["prompts"],
            "same_first_token": statistics.mean(a[:1] == b[:1] for a, b in pairs),
            "same_answer": statistics.mean(a == b for a, b in pairs),
        }
    return results


def table(results: dict[str, dict[str, Any]]) -> str:
    lines = [
        "| workload | contender | rows/s | omni_batch is | whole, s | peak, GB | same first token, answer |",
        "| --- | --- | --- | --- | --- | --- | --- |",
    ]
    for name, runs in results.items():
        for number, (contender, run) in enumerate(runs.items()):
            ratio = f"{next(iter(runs.values()))['rows_per_s'] / run['rows_per_s']:.2f}x" if number else ""
            agreement = f"{run['same_first_token']:.0%}, {run['same_answer']:.0%}" if number else ""
            cells = [
                "" if number else f"{name}, {run['rows']} rows",
                CONTENDERS[contender],
                f"{run['rows_per_s']:.2f}",
                ratio,
                f"{run['whole_s']:.0f}",
                f"{run['peak_mb'] / 1024:.1f}",
                agreement if run["same_prompts"] else "PROMPTS DIFFER",
            ]
            lines.append(f"| {' | '.join(cells)} |")
    for contender, label in list(CONTENDERS.items())[1:]:
        if all({"omni", contender} <= results.get(name, {}).keys() for name in HEADLINE):
            ratios = [
                results[n]["omni"]["rows_per_s"] / results[n][contender]["rows_per_s"] for n in HEADLINE
            ]
            lines.append(f"\nGeometric mean over {label}: {statistics.geometric_mean(ratios):.2f}x")
    return "\n".join(lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS, default=list(CONTENDERS))
    parser.add_argument("--scale", type=float, default=1, help="multiplies the number of rows")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--vision-model", default=VISION)
    parser.add_argument("--text-model", default=TEXT)
    parser.add_argument(
        "--engine", type=json.loads, default={}, help="JSON for all contenders; null unsets a key"
    )
    parser.add_argument("--folder", type=Path, default=Path("out/benchmarks"))
    parser.add_argument(
        "--gpu-layout", action="store_true", help="on a CPU, give each engine its own process, as on a GPU"
    )
    options = parser.parse_args()
    if options.gpu_layout:
        path = os.pathsep.join([*sys.path, str(ROOT / "tests/release/platform")])
        os.environ.update({OWN_PROCESS: "1", "PYTHONPATH": path, "VLLM_CPU_OMP_THREADS_BIND": "nobind"})

    results = {}
    for name in options.workloads:
        results[name] = run_workload(name, options)
        (options.folder / "results.json").write_text(json.dumps(results, indent=1))
        print(table({name: results[name]}), file=sys.stderr, flush=True)
    write_chart(
        {name: runs for name, runs in results.items() if name in HEADLINE},
        CONTENDERS,
        options.folder / "speed.svg",
    )
    print(table(results))
    runs = [run for runs in results.values() for run in runs.values()]
    if not all(run["same_prompts"] and run["same_first_token"] >= 0.8 for run in runs):
        sys.exit("The contenders did not do the same work.")


if __name__ == "__main__":
    main()

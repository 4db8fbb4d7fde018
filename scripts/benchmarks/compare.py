"""omni_batch and its peers in turn, on the same rows, model and engine limits."""

import argparse
import json
import statistics
import sys
from pathlib import Path
from typing import Any

from benchmarks.chart import write_chart
from benchmarks.contenders import LABELS, Run, run_contender
from benchmarks.workloads import TEXT, VISION, WORKLOADS, job_of, one_layer_model, write_rows
from huggingface_hub import snapshot_download

OURS = ("cli", "api")

# By workload, then by contender.
Results = dict[str, dict[str, dict[str, Any]]]


def run_workload(name: str, options: argparse.Namespace) -> dict[str, Any]:
    workload, folder = WORKLOADS[name], options.folder.resolve() / name
    folder.mkdir(parents=True, exist_ok=True)
    # Each run has rows of its own, so that no cache carries over.
    files = [folder / f"rows-{run}.parquet" for run in range(options.runs)]
    for seed, file in enumerate(files, options.seed):
        write_rows(name, file, options.scale, seed)
    model = {VISION: options.vision_model, TEXT: options.text_model}.get(workload.model, workload.model)
    if not Path(model).exists():
        model = snapshot_download(
            model, allow_patterns=["*.json", "*.txt", "*.jinja", "*.model", "*.safetensors"]
        )
    if workload.one_layer:
        model = one_layer_model(model, folder / "model")
    engine = {key: value for key, value in (workload.engine | options.engine).items() if value is not None}
    job = job_of(workload, model, engine, files[0])

    own_process = workload.own_process or options.gpu_layout
    entered = [each for each in options.contenders if each in (*OURS, "tuned", "shipped", workload.peer)]
    runs = {contender: run_contender(contender, job, files, own_process) for contender in entered}
    return {contender: _summed_up(each, runs[entered[0]]) for contender, each in runs.items()}


def _summed_up(runs: list[Run], reference: list[Run]) -> dict[str, Any]:
    rates = [len(run["prompts"]) / run["seconds"] for run in runs]
    both = list(zip(runs, reference, strict=True))
    answers = [pair for run, other in both for pair in zip(run["answers"], other["answers"], strict=True)]
    return {key: value for key, value in runs[-1].items() if key not in ("prompts", "answers", "seconds")} | {
        "rows": len(runs[0]["prompts"]),
        "rows_per_s": statistics.median(rates),
        "each_run": rates,
        "same_prompts": all(run["prompts"] == other["prompts"] for run, other in both),
        "same_first_token": statistics.mean(a[:1] == b[:1] for a, b in answers),
        "same_answer": statistics.mean(a == b for a, b in answers),
    }


def _lead(runs: dict[str, Any], peer: str) -> float:
    """That of the slower of our two interfaces."""
    return min(runs[each]["rows_per_s"] for each in OURS if each in runs) / runs[peer]["rows_per_s"]


def table(results: Results) -> str:
    def cell(runs: dict[str, Any], contender: str) -> str:
        if contender not in runs:
            return ""
        rate = runs[contender]["rows_per_s"]
        shown = f"{rate:,.{0 if rate >= 100 else 1 if rate >= 10 else 2}f}"
        return shown if contender in OURS else f"{shown} (**{_lead(runs, contender):.2f}x**)"

    entered = [each for each in LABELS if any(each in runs for runs in results.values())]
    rows = [["workload", "rows", *map(LABELS.get, entered)], ["---"] * (2 + len(entered))]
    for name, runs in results.items():
        rows.append([name, f"{next(iter(runs.values()))['rows']:,}", *(cell(runs, each) for each in entered)])
    leads = {peer: [_lead(runs, peer) for runs in results.values() if peer in runs] for peer in entered}
    means = ["" if peer in OURS else f"**{statistics.geometric_mean(leads[peer]):.2f}x**" for peer in entered]
    return "\n".join(f"| {' | '.join(row)} |" for row in [*rows, ["geometric mean", "", *means]])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--contenders", nargs="+", choices=LABELS, default=list(LABELS)[:-1])
    parser.add_argument("--runs", type=int, default=3, help="of which the median is taken")
    parser.add_argument("--scale", type=float, default=1, help="multiplies the number of rows")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--vision-model", default=VISION)
    parser.add_argument("--text-model", default=TEXT)
    parser.add_argument(
        "--engine", type=json.loads, default={}, help="JSON for all contenders; null unsets a key"
    )
    parser.add_argument("--folder", type=Path, default=Path("out/benchmarks"))
    parser.add_argument(
        "--gpu-layout", action="store_true", help="on a CPU, give every engine its own process, as on a GPU"
    )
    options = parser.parse_args()
    if not set(OURS) & set(options.contenders):
        parser.error("--contenders needs cli or api")

    results: Results = {}
    for name in options.workloads:
        results[name] = run_workload(name, options)
        (options.folder / "results.json").write_text(json.dumps(results, indent=1))
        print(table({name: results[name]}).splitlines()[2], file=sys.stderr, flush=True)
    write_chart(results, LABELS, options.folder / "speed.svg")
    print(table(results))
    runs = [run for runs in results.values() for run in runs.values()]
    if not all(run["same_prompts"] and run["same_first_token"] >= 0.8 for run in runs):
        sys.exit("The contenders did not do the same work; see results.json.")


if __name__ == "__main__":
    main()

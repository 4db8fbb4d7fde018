"""Two single-core CPU replicas against one, on the same rows.

scripts/bench replicas [--rows N] [--model NAME] [--heavy-tail]

With --heavy-tail, two replicas take many units of rows whose answers have a heavy tail of lengths. An
engine is full while it has a request for each place. Time counts from its first step to the job's last.
"""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

WORDS = ["river", "engine", "garden", "letter", "winter", "market", "signal", "bridge", "forest", "camera"]
BATCH = 32
UNIT_ROWS = 250
LONGEST_ANSWER = 256


def write_job(folder: Path, model: str, rows: int) -> Path:
    """Distinct prompts and answers of one length, so that every row is the same amount of work."""
    choose = random.Random(0).choices
    lines = (json.dumps({"text": f"{n}: {' '.join(choose(WORDS, k=32))}"}) + "\n" for n in range(rows))
    (folder / "rows.jsonl").write_text("".join(lines))
    job = {
        "model": {"name": model},
        # The same batch size for both, or halving the rows would halve the batches too.
        "engine": {"max_model_len": 512, "max_num_seqs": BATCH, "enforce_eager": True},
        "source": {"path": str(folder / "rows.jsonl")},
        "prompt": {"user": "{{ text }}"},
        "sampling": {"temperature": 0, "max_tokens": 32, "ignore_eos": True},
    }
    (folder / "job.yaml").write_text(json.dumps(job))
    return folder / "job.yaml"


def measure(job: Path, cores: list[int], *overrides: str) -> dict[str, Any]:
    """One replica on each of these cores. The runner is confined to them too."""
    output = job.with_name(f"out-{len(cores)}")
    command = [sys.executable, "-m", "omni_batch", f"job={job}", f"output.path={output}"]
    subprocess.run(
        [*command, f"cluster.replicas={len(cores)}", *overrides],
        preexec_fn=lambda: os.sched_setaffinity(0, cores),
        stdout=subprocess.DEVNULL,
        check=True,
    )
    return dict(json.loads((output / "summary.json").read_text())["timings"])


def heavy_tail(folder: Path, model: str, rows: int, cores: list[int]) -> None:
    """The model is cut to two layers, so that a few minutes hold thousands of steps, as on a GPU."""
    file, rng = write_job(folder, model, rows), random.Random(0)
    lengths = [min(int(4 * rng.paretovariate(1.1)), LONGEST_ANSWER) for _ in range(rows)]
    lines = (json.dumps({"text": str(n), "own": {"max_tokens": length}}) for n, length in enumerate(lengths))
    (folder / "rows.jsonl").write_text("\n".join(lines))
    job = json.loads(file.read_text())
    job["prompt"] = {"text": "{{ text }}", "per_row": {"sampling": "own"}}
    job["engine"] |= {
        "load_format": "dummy",
        "hf_overrides": {"num_hidden_layers": 2},
        "scheduler_cls": "benchmarks.watched_scheduler.WatchedScheduler",
    }
    file.write_text(json.dumps(job))
    os.environ["BENCHMARK_STEPS"] = str(folder)
    timings = measure(file, cores, f"cluster.unit_rows={UNIT_ROWS}")
    engines = [np.loadtxt(path, unpack=True) for path in folder.glob("*.steps")]
    end = max(times[-1] for times, _ in engines)
    full_s = sum(np.diff(times, append=end)[requests >= BATCH].sum() for times, requests in engines)
    whole_s = sum(end - times[0] for times, _ in engines)
    last_s = sum(end - times[requests >= BATCH][-1] for times, requests in engines)
    print(f"{rows:,} rows in units of {UNIT_ROWS}, on {len(engines)} engines of {BATCH} places")
    print(
        f"answers: median {np.median(lengths):.0f} tokens, mean {np.mean(lengths):.0f}, most {max(lengths)}"
    )
    print(f"{timings['rows_per_s']:.1f} rows/s; engines full for {full_s / whole_s:.1%} of {whole_s:.0f} s")
    print(f"of the rest, {last_s / whole_s:.1%} is the job's end, when no row is left to take")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, help="by default 256, or 40,000 with --heavy-tail")
    parser.add_argument("--heavy-tail", action="store_true")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    options = parser.parse_args()
    rows = options.rows or (40_000 if options.heavy_tail else 256)
    cores = sorted(os.sched_getaffinity(0))[:2]
    if len(cores) < 2:
        sys.exit("This needs two cores.")
    with tempfile.TemporaryDirectory() as folder:
        if options.heavy_tail:
            heavy_tail(Path(folder), options.model, rows, cores)
            return
        job = write_job(Path(folder), options.model, rows)
        one, two = measure(job, cores[:1]), measure(job, cores)
    print(f"{options.model}, {rows} rows, cores {cores}")
    print("replicas  rows/s  start-up s  total s")
    for count, timings in enumerate((one, two), 1):
        print(f"{count:8}{timings['rows_per_s']:8.2f}{timings['startup_s']:12.1f}{timings['total_s']:9.1f}")
    print(f"speed-up after start-up: {two['rows_per_s'] / one['rows_per_s']:.2f}x")
    print(f"speed-up with start-up:  {one['total_s'] / two['total_s']:.2f}x")


if __name__ == "__main__":
    main()

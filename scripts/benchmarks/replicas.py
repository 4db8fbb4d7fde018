"""Two single-core CPU replicas against one, on the same rows.

scripts/bench replicas [--rows N] [--model NAME]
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

WORDS = ["river", "engine", "garden", "letter", "winter", "market", "signal", "bridge", "forest", "camera"]


def write_job(folder: Path, model: str, rows: int) -> Path:
    """Distinct prompts and answers of one length, so that every row is the same amount of work."""
    choose = random.Random(0).choices
    lines = (json.dumps({"text": f"{n}: {' '.join(choose(WORDS, k=32))}"}) + "\n" for n in range(rows))
    (folder / "rows.jsonl").write_text("".join(lines))
    job = {
        "model": {"name": model},
        # The same batch size for both, or halving the rows would halve the batches too.
        "engine": {"max_model_len": 512, "max_num_seqs": 32, "enforce_eager": True},
        "source": {"path": str(folder / "rows.jsonl")},
        "prompt": {"user": "{{ text }}"},
        "sampling": {"temperature": 0, "max_tokens": 32, "ignore_eos": True},
    }
    (folder / "job.yaml").write_text(json.dumps(job))
    return folder / "job.yaml"


def measure(job: Path, cores: list[int]) -> dict[str, Any]:
    """One replica on each of these cores. The runner is confined to them too."""
    output = job.with_name(f"out-{len(cores)}")
    command = [sys.executable, "-m", "omni_batch", f"job={job}", f"output.path={output}"]
    subprocess.run(
        [*command, f"cluster.replicas={len(cores)}"],
        preexec_fn=lambda: os.sched_setaffinity(0, cores),
        stdout=subprocess.DEVNULL,
        check=True,
    )
    return dict(json.loads((output / "summary.json").read_text())["timings"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=256)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    options = parser.parse_args()
    cores = sorted(os.sched_getaffinity(0))[:2]
    if len(cores) < 2:
        sys.exit("This needs two cores.")
    with tempfile.TemporaryDirectory() as folder:
        job = write_job(Path(folder), options.model, options.rows)
        one, two = measure(job, cores[:1]), measure(job, cores)
    print(f"{options.model}, {options.rows} rows, cores {cores}")
    print("replicas  rows/s  start-up s  total s")
    for count, timings in enumerate((one, two), 1):
        print(f"{count:8}{timings['rows_per_s']:8.2f}{timings['startup_s']:12.1f}{timings['total_s']:9.1f}")
    print(f"speed-up after start-up: {two['rows_per_s'] / one['rows_per_s']:.2f}x")
    print(f"speed-up with start-up:  {one['total_s'] / two['total_s']:.2f}x")


if __name__ == "__main__":
    main()

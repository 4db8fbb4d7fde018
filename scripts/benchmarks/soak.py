"""Kill a running job with SIGKILL again and again, then compare its output with an unbroken run's."""

import argparse
import json
import random
import shutil
import subprocess
import sys
import time
from collections import Counter
from pathlib import Path

import psutil
import pyarrow as pa
import pyarrow.parquet as pq

from omni_batch.doctor.models import save_tiny_llama


def committed(output: Path) -> set[Path]:
    return {*output.glob("data/*"), *output.glob(".omni_batch/**/journal/**/*.*")}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--rows", type=int, default=40_000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--folder", type=Path, default=Path("out/benchmarks/soak"))
    options = parser.parse_args()
    rng, folder = random.Random(options.seed), options.folder
    shutil.rmtree(folder / "killed", ignore_errors=True)
    folder.mkdir(parents=True, exist_ok=True)

    texts = [None if row % 500 == 7 else f"row {row}" for row in range(options.rows)]
    pq.write_table(pa.table({"id": range(options.rows), "text": texts}), folder / "rows.parquet")
    job = {
        "model": {"name": save_tiny_llama(folder / "model")},
        "engine": {"dtype": "float32", "enforce_eager": True, "max_num_seqs": 32},
        "source": {"path": str(folder / "rows.parquet")},
        "prompt": {"text": "{{ text }}"},
        "sampling": {"temperature": 0, "max_tokens": 24, "ignore_eos": True},
        "output": {"part_rows": 700},
    }
    (folder / "job.yaml").write_text(json.dumps(job))

    def start(name: str, *overrides: str) -> psutil.Popen:
        arguments = [f"job={folder / 'job.yaml'}", f"output.path={folder / name}", *overrides]
        return psutil.Popen([sys.executable, "-m", "omni_batch", *arguments], stderr=subprocess.DEVNULL)

    kills: Counter[str] = Counter()
    survivors, runner = 0, start("killed")
    while kills.total() < options.kills:
        # Most kills fall among commits. The rest fall anywhere in start-up.
        if rng.random() < 0.8:
            before = committed(folder / "killed")
            while not committed(folder / "killed") - before and runner.poll() is None:
                time.sleep(0.02)
        time.sleep(rng.uniform(0, 2))
        if runner.poll() is not None:
            sys.exit(
                f"The job ended with {runner.returncode} after {kills.total()} kills; give it more --rows."
            )
        children = runner.children(recursive=True)
        if children and rng.random() < 0.2:
            children[0].kill()
            kills["engine"] += 1
            continue
        runner.kill()
        runner.wait()
        kills["runner"] += 1
        _, alive = psutil.wait_procs(children, timeout=2)
        survivors += sum(child.is_running() and child.status() != psutil.STATUS_ZOMBIE for child in alive)
        runner = start("killed")
    assert runner.wait() == 0 and start("unbroken", "run.overwrite=true").wait() == 0

    killed, unbroken = (pq.read_table(folder / name / "data").to_pylist() for name in ("killed", "unbroken"))
    counts = Counter(row["id"] for row in killed)
    lost, doubled = options.rows - len(counts), len(killed) - len(counts)
    differing = sum(a != b for a, b in zip(killed, unbroken, strict=False))
    print(f"kills {dict(kills)}: {lost} lost, {doubled} doubled, {differing} differing, {survivors} orphans")
    sys.exit(bool(lost or doubled or survivors))


if __name__ == "__main__":
    main()

"""The runner's own speed and memory at N and 10N rows, with the engine taken out. One row group each."""

import argparse
import json
import random
import sys
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
from benchmarks.measure import measure
from benchmarks.workloads import TEXT, VISION, photograph, words

WITHOUT_ENGINE = (
    "from omni_batch.worker.process import Worker; Worker.module = 'benchmarks.no_engine';"
    "from omni_batch.cli import main; main()"
)


def text_rows(count: int) -> pa.Table:
    rng = random.Random(0)
    return pa.table({"id": range(count), "text": [words(rng, 12) for _ in range(count)]})


def image_rows(count: int) -> pa.Table:
    """Bytes after a JPEG's end are not part of the picture, and make each copy a different file."""
    rng = random.Random(0)
    images = [photograph(rng, 640, 480) for _ in range(16)]
    cells = [images[row % 16] + rng.randbytes(400_000) for row in range(count)]
    return pa.table({"text": ["Describe it."] * count, "image": pa.array(cells, pa.large_binary())})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text", type=int, nargs="*", default=[100_000, 1_000_000])
    parser.add_argument("--images", type=int, nargs="*", default=[1_000, 10_000])
    parser.add_argument("--folder", type=Path, default=Path("out/benchmarks/overhead"))
    options = parser.parse_args()
    options.folder.mkdir(parents=True, exist_ok=True)
    rows, output, file = (options.folder / name for name in ("rows.parquet", "out", "job.yaml"))

    print("| rows | rows/s | peak, MB | of that the runner, MB |\n| --- | --- | --- | --- |")
    for kind, count in [*(("text", n) for n in options.text), *(("images", n) for n in options.images)]:
        job = {"model": {"name": TEXT}, "prompt": {"user": "{{ text }}"}}
        if kind == "images":
            one_tile = {"do_image_splitting": False, "size": {"longest_edge": 512}}
            job = {"model": {"name": VISION}, "engine": {"mm_processor_kwargs": one_tile}}
            job["prompt"] = {"user": "{{ text }}", "images": "image"}
        table = (text_rows if kind == "text" else image_rows)(count)
        pq.write_table(table, rows, row_group_size=count, write_batch_size=16)
        del table
        file.write_text(json.dumps(job | {"source": {"path": str(rows)}, "output": {"path": str(output)}}))
        command = [sys.executable, "-c", WITHOUT_ENGINE, f"job={file}", "run.overwrite=true"]
        measured = measure(command, options.folder / "log")
        rate = json.loads((output / "summary.json").read_text())["timings"]["rows_per_s"]
        print(
            f"| {count:,} {kind} | {rate:,.0f} | {measured.peak_mb:,.0f} | {measured.runner_peak_mb:,.0f} |",
            flush=True,
        )
    rows.unlink()


if __name__ == "__main__":
    main()

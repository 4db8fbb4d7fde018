"""What retries cost, how near an estimate comes, and the memory that a long document takes."""

import argparse
import json
import random
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from benchmarks.measure import measure
from benchmarks.overhead import WITHOUT_ENGINE
from benchmarks.workloads import TEXT, VISION, words
from PIL import Image

import omni_batch


def retries_and_estimate(rows: int, folder: Path) -> None:
    job = {
        "model": TEXT,
        "prompt": {"user": "{{ text }}"},
        "sampling": {"max_tokens": 16, "ignore_eos": True},
    }
    rng = random.Random(0)
    source = {"data": [{"id": row, "text": words(rng, 8)} for row in range(rows)]}

    def seconds(name: str, **keys: Any) -> float:
        started = time.monotonic()
        omni_batch.run(job, source=source, output=folder / name, **keys)
        return time.monotonic() - started

    with omni_batch.keep_engine():
        hours = omni_batch.run(job, source=source, output=folder, run={"estimate": rows // 8})["hours"]
        plain, retried = seconds("plain"), seconds("retried", retry={"until": "attempts > 1 or id % 4"})
    low, likely, high = (3600 * hours[key] for key in ("low", "likely", "high"))
    print(f"estimated {likely:.1f} s ({low:.1f} to {high:.1f}), and took {plain:.1f} s")
    print(f"with a quarter of the rows tried twice: {retried:.1f} s, {retried / plain:.2f}x")


def document(pages: int, folder: Path) -> None:
    first, *others = (Image.new("1", (300, 420), page % 2) for page in range(pages))
    first.save(source := folder / f"{pages}.pdf", save_all=True, append_images=others)
    job = {
        "model": VISION,
        "engine": {"mm_processor_kwargs": {"do_image_splitting": False, "size": {"longest_edge": 512}}},
        "source": str(source),
        "split": {"column": "document", "by": "pages"},
        "prompt": {"user": "Read it.", "images": "document"},
        "output": str(folder / f"pages-{pages}"),
    }
    (file := folder / "job.yaml").write_text(json.dumps(job))
    measured = measure([sys.executable, "-c", WITHOUT_ENGINE, str(file)], folder / "log")
    print(
        f"{pages:,} pages, engine out: peak {measured.peak_mb:,.0f} MB, runner {measured.runner_peak_mb:,.0f}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=800)
    parser.add_argument("--pages", type=int, nargs="*", default=[200, 2000])
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        retries_and_estimate(options.rows, Path(folder))
        for pages in options.pages:
            document(pages, Path(folder))


if __name__ == "__main__":
    main()

"""Rows that share an image but lie far apart, with the engine out: decodes, memory and the survey's cost.

By default the render processes are out too, and a decode is counted wherever one would make it: at each
change of image within a batch. With --render they are real, and so are the decodes, but far slower.
"""

import argparse
import io
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from benchmarks.workloads import QUESTIONS, VISION
from PIL import Image

from omni_batch.backend.messages import Report, Result
from omni_batch.columns.table import Answer, Widths

ROWS_AN_IMAGE = 4


class CountingBackend:
    loaded, is_rendering, closed, widths = True, False, False, Widths()
    decodes = 0

    def __init__(self, *_: Any) -> None:
        self._results: list[Result] = []

    @property
    def has_room(self) -> bool:
        return len(self._results) < 2048

    def submit(self, works: list[Any]) -> None:
        CountingBackend.decodes += len(list(groupby(work.prompt.media[0].digest for work in works)))
        self._results += [Result(work.request_id, [Answer("Yes.", "stop")]) for work in works]

    def poll(self, timeout_s: float, expecting: bool) -> list[Report]:
        results, self._results = self._results, []
        time.sleep(0 if results else timeout_s)
        return [Report(results)]

    def close(self) -> None:
        self.closed = True


def write_rows(path: Path, rows: int, order: str) -> int:
    """Returns the number of distinct images. Bytes after a JPEG's end make each a different file."""
    stream = io.BytesIO()
    Image.new("RGB", (16, 16), "teal").save(stream, "JPEG")
    each = 1 if order == "nothing shared" else ROWS_AN_IMAGE
    numbers = np.random.default_rng(0).permutation(rows) if order == "shuffled" else np.arange(rows)
    images = [stream.getvalue() + b"%d" % number for number in numbers // each]
    table = pa.table({"image": images, "question": pa.array(QUESTIONS).take(numbers % ROWS_AN_IMAGE)})
    pq.write_table(table, path, row_group_size=50_000)
    return -(-rows // each)


def run_here(folder: str, lookahead_rows: int, render: bool, with_survey: bool) -> None:
    """The runner's process. Prints its figures."""
    import omni_batch
    from omni_batch import job
    from omni_batch.pipeline.survey import Survey
    from omni_batch.runner import workers

    work, figures = Survey._work, {"survey_s": 0.0}

    def timed_work(survey: Survey, pending: Any) -> None:
        work(survey, pending if with_survey else [])
        figures["survey_s"] = time.thread_time()

    Survey._work, job.write_report = timed_work, lambda *_: None
    if render:
        workers.Worker.module, os.environ["BENCHMARK_DECODES"] = (
            "benchmarks.counted_decodes",
            f"{folder}/decodes",
        )
    else:
        workers.Worker = CountingBackend
    started = time.process_time()
    omni_batch.run(
        {"model": {"name": VISION}, "prompt": {"user": "{{ question }}", "images": "image"}},
        engine={"mm_processor_kwargs": {"do_image_splitting": False, "size": {"longest_edge": 512}}},
        sampling={"temperature": 0, "max_tokens": 4},
        source={"path": f"{folder}/rows.parquet"},
        output={"path": f"{folder}/out"},
        run={"lookahead_rows": lookahead_rows},
    )
    figures["cpu_s"] = time.process_time() - started
    figures["decodes"] = os.path.getsize(f"{folder}/decodes") if render else CountingBackend.decodes
    figures["peak_mb"] = int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 1024
    print(json.dumps(figures))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000, help="a hundred lookaheads")
    parser.add_argument("--render", action="store_true")
    options = parser.parse_args()
    lookahead, few = max(options.rows // 100, 1), options.rows // 10
    print(f"run.lookahead_rows={lookahead}, and {ROWS_AN_IMAGE} questions about each image.\n")
    print("| rows | survey | decodes an image | runner's peak, MB | its CPU, µs a row | of that the survey |")
    print("| --- " * 6 + "|")
    for rows, order, with_survey in (
        (few, "shuffled", False),
        (few, "shuffled", True),
        (options.rows, "shuffled", True),
        (few, "in order", True),
        (few, "nothing shared", True),
    ):
        with tempfile.TemporaryDirectory() as folder:
            images = write_rows(Path(folder, "rows.parquet"), rows, order)
            arguments = (folder, lookahead, options.render, with_survey)
            program = f"from benchmarks.far_apart import run_here; run_here{arguments!r}"
            done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
        if done.returncode:
            sys.exit(done.stderr)
        found = json.loads(done.stdout.splitlines()[-1])
        print(
            f"| {rows:,} {order} | {'on' if with_survey else 'off'} | {found['decodes'] / images:.3f} "
            f"| {found['peak_mb']:,.0f} | {found['cpu_s'] / rows * 1e6:.0f} "
            f"| {found['survey_s'] / found['cpu_s']:.1%} |",
            flush=True,
        )


if __name__ == "__main__":
    main()

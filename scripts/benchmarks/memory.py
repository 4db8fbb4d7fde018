"""Peak memory on inputs that press on each bound, at N and 10N rows, with the engine taken out."""

import argparse
import json
import os
import random
import re
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import psutil
import pyarrow as pa
import pyarrow.parquet as pq
from benchmarks.overhead import WITHOUT_ENGINE
from benchmarks.workloads import TEXT, VISION, photograph, words

from omni_batch.io.folder import Folder

BUDGETS = {"lookahead_mb": 64, "window_mb": 64}
STORE_BYTES_PER_S = 5e6
CHAT = {"model": {"name": TEXT}, "prompt": {"user": "{{ text }}"}}
LOGPROBS = CHAT | {"sampling": {"logprobs": 20, "max_tokens": 1024, "temperature": 0}}


class Input(NamedTuple):
    title: str
    rows: int  # N
    row: Callable[[random.Random, Path], dict[str, str]]
    job: dict[str, Any]
    slow_store: bool = False


class Peaks(NamedTuple):
    runner: float
    renderer: float  # the largest, with the pages that it shares with the worker


def large_file(rng: random.Random, folder: Path) -> dict[str, str]:
    """Bytes after a JPEG's end are not part of the picture. These are a hole, which takes no disk."""
    path = folder / f"{rng.getrandbits(64)}.jpg"
    path.write_bytes(photograph(rng, 640, 480))
    os.truncate(path, 30_000_000)
    return {"text": "Describe it.", "image": str(path)}


def text_of(count: int) -> Callable[[random.Random, Path], dict[str, str]]:
    return lambda rng, folder: {"text": words(rng, count)}


IDLE = Input("short texts", 10, text_of(12), CHAT)
INPUTS = {
    "files": Input(
        "files of 30 MB, named by path",
        20,
        large_file,
        {
            "model": {"name": VISION},
            "engine": {
                "mm_processor_cache_gb": 0.0625,  # a budget too, which N rows should fill
                "mm_processor_kwargs": {"do_image_splitting": False, "size": {"longest_edge": 512}},
            },
            "prompt": {"user": "{{ text }}", "images": "image"},
        },
    ),
    "store": Input(
        "`pool: none` onto a store of 5 MB/s",
        100,
        text_of(100),
        CHAT | {"embeddings": {"states": {"pool": "none"}}},
        slow_store=True,
    ),
    "logprobs": Input("20 logprobs for 1,024 tokens", 60, text_of(12), LOGPROBS),
    "duplicates": Input("identical rows with those logprobs", 1200, lambda *_: {"text": "Hello"}, LOGPROBS),
    "cell": Input(
        "text cells of 20 MB, truncated",
        5,
        lambda rng, folder: {"text": (words(rng, 2000) * 2000)[:20_000_000]},
        CHAT | {"prompt": {"user": "{{ text }}", "truncate": "right"}},
    ),
}


def slow_down_storage() -> None:
    """Called in the runner. All its writes share one link."""
    link, write_many, upload = threading.Lock(), Folder.write_many, Folder.upload

    def send(size: int) -> None:
        with link:
            time.sleep(size / STORE_BYTES_PER_S)

    def slow_write_many(folder: Folder, files: dict[str, bytes]) -> None:
        send(sum(map(len, files.values())))
        write_many(folder, files)

    def slow_upload(folder: Folder, name: str, local: str) -> None:
        send(os.path.getsize(local))
        upload(folder, name, local)

    Folder.write_many, Folder.upload = slow_write_many, slow_upload


def peak_mb(process: psutil.Process) -> float:
    """The kernel's own record of the resident size, so that no peak falls between two samples."""
    found = re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text())
    return int(found[1]) / 1024 if found else 0


def watch(command: list[str], log: Path) -> Peaks:
    runner_mb = renderer_mb = 0.0
    with log.open("w") as file, psutil.Popen(command, stdout=file, stderr=subprocess.STDOUT) as runner:
        while runner.poll() is None:
            with suppress(psutil.Error, OSError):
                runner_mb = max(runner_mb, peak_mb(runner))
                for worker in runner.children():
                    forks = (each for each in worker.children() if each.cmdline() == worker.cmdline())
                    renderer_mb = max([renderer_mb, *map(peak_mb, forks)])
            time.sleep(0.1)
    if runner.returncode:
        raise RuntimeError(f"the job exited with {runner.returncode}:\n{log.read_text()[-2000:]}")
    return Peaks(runner_mb, renderer_mb)


def run(given: Input, count: int, parent: Path) -> Peaks:
    with tempfile.TemporaryDirectory(dir=parent.resolve()) as name:
        folder, rng = Path(name), random.Random(0)
        rows, output, file = (folder / name for name in ("rows.parquet", "out", "job.yaml"))
        table = pa.Table.from_pylist([given.row(rng, folder) for _ in range(count)])
        pq.write_table(table, rows, row_group_size=max(1, (count << 20) // table.nbytes))
        del table
        places = {"source": {"path": str(rows)}, "output": {"path": str(output)}}
        file.write_text(json.dumps(given.job | places | {"run": BUDGETS | {"max_error_rate": 0}}))
        slow = "from benchmarks.memory import slow_down_storage; slow_down_storage();" * given.slow_store
        return watch([sys.executable, "-c", slow + WITHOUT_ENGINE, f"job={file}"], folder / "log")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--inputs", nargs="*", choices=INPUTS, default=list(INPUTS))
    parser.add_argument("--folder", type=Path, default=Path("out/benchmarks/memory"))
    options = parser.parse_args()
    options.folder.mkdir(parents=True, exist_ok=True)

    idle = run(IDLE, IDLE.rows, options.folder)
    budgets = " and ".join(f"run.{key}={value}" for key, value in BUDGETS.items())
    print(f"Peak resident MB. The runner's budget is {sum(BUDGETS.values())} MB: {budgets}.")
    print(f"Idle, on {IDLE.rows} {IDLE.title}: runner {idle.runner:,.0f}, renderer {idle.renderer:,.0f}.\n")
    print("| input | N | runner at N | at 10N | ratio | 10N less idle | renderer at N | at 10N | ratio |")
    print("| --- " * 9 + "|")
    for given in map(INPUTS.get, options.inputs):
        few, many = (run(given, count, options.folder) for count in (given.rows, 10 * given.rows))
        print(
            f"| {given.title} | {given.rows:,} | {few.runner:,.0f} | {many.runner:,.0f} "
            f"| {many.runner / few.runner:.2f} | {many.runner - idle.runner:,.0f} "
            f"| {few.renderer:,.0f} | {many.renderer:,.0f} | {many.renderer / few.renderer:.2f} |",
            flush=True,
        )


if __name__ == "__main__":
    main()

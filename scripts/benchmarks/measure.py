"""Time a command, and watch the memory of all its processes."""

import json
import subprocess
import sys
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil


@dataclass(frozen=True)
class Measured:
    seconds: float
    peak_mb: float  # proportional set size, so that pages shared by forked processes count once
    runner_peak_mb: float  # of the first process alone


def measure(command: list[str], log: Path, environment: dict[str, str] | None = None) -> Measured:
    started, peak, first_peak = time.monotonic(), 0, 0
    with log.open("w") as file:
        process = subprocess.Popen(command, stdout=file, stderr=subprocess.STDOUT, env=environment)
        root = psutil.Process(process.pid)
        while True:
            with suppress(subprocess.TimeoutExpired):
                process.wait(2)  # reading a process's memory maps costs it time too
                break
            with suppress(psutil.Error):
                sizes = [each.memory_full_info().pss for each in (root, *root.children(recursive=True))]
                peak, first_peak = max(peak, sum(sizes)), max(first_peak, sizes[0])
    if process.returncode:
        raise RuntimeError(f"{' '.join(command)} exited with {process.returncode}; see {log}")
    return Measured(time.monotonic() - started, peak / 2**20, first_peak / 2**20)


def run_omni_batch(
    job: dict[str, Any], output: Path, *overrides: str, environment: dict[str, str] | None = None
) -> tuple[Measured, dict[str, Any]]:
    """Through the command line, from scratch. Returns the summary too."""
    file = output.with_suffix(".yaml")
    file.write_text(json.dumps(job))
    arguments = [f"job={file}", f"output.path={output}", "run.overwrite=true", *overrides]
    measured = measure(
        [sys.executable, "-m", "omni_batch", *arguments], output.with_suffix(".log"), environment
    )
    return measured, json.loads((output / "summary.json").read_text())

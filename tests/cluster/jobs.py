"""A small, slow job run as a command, and ways to watch it from outside."""

import json
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import pyarrow.parquet as pq
import yaml

from omni_batch.io.folder import Folder
from omni_batch.store.layout import STAGES, parse_span
from omni_batch.store.lease import leases

ROWS = 120
TOKENS = 48
PATIENCE_S = 400


def write_job(folder, model):
    """One row at a time, so that a test can catch a replica in the middle of its unit."""
    (folder / "rows.jsonl").write_text("".join(json.dumps({"n": n}) + "\n" for n in range(ROWS)))
    job = {
        "model": {"name": model},
        "engine": {"max_model_len": 256, "max_num_seqs": 1},
        "source": {"path": str(folder / "rows.jsonl")},
        "prompt": {"text": "{{ 'x' * n }}"},
        "sampling": {"temperature": 0, "max_tokens": TOKENS, "ignore_eos": True},
        "output": {"path": str(folder / "out")},
        "run": {"render_processes": 1},
    }
    (folder / "job.yaml").write_text(yaml.safe_dump(job))
    return folder / "job.yaml"


@contextmanager
def started(job, *arguments):
    command = [sys.executable, "-m", "omni_batch", f"job={job}", *arguments]
    process = psutil.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    try:
        yield process
    finally:
        if process.poll() is None:
            kill([*process.children(recursive=True), process])
            print(process.communicate()[0])


def ended(process):
    text = process.communicate(timeout=PATIENCE_S)[0]
    print(text)
    return process.returncode, text


def run(job, *arguments):
    with started(job, *arguments) as process:
        return ended(process)


def wait_for(condition, process=None):
    deadline = time.monotonic() + PATIENCE_S
    while not (found := condition()):
        assert process is None or process.poll() is None, ended(process)
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.05)
    return found


def at_work(output):
    """The live leases that have some of their rows in the journal."""
    folder = Folder(str(output))
    starts = [parse_span(name).start for name in folder.sizes(f"{STAGES}/0/journal")]
    return [held for held in leases(folder) if held.live and any(start in held.rows for start in starts)]


def kill(processes):
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.kill()


def is_gone(process):
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def summary(output):
    return json.loads(Path(output, "summary.json").read_text())


def assert_each_row_once(output):
    """Row n has a prompt of n bytes after the start token, which ties each answer to its own row."""
    rows = [row for part in sorted(Path(output, "data").iterdir()) for row in pq.read_table(part).to_pylist()]
    found = [(row["n"], row["num_prompt_tokens"], row["num_output_tokens"]) for row in rows]
    assert found == [(n, n + 1, TOKENS) for n in range(ROWS)]
    assert summary(output)["status"] == "complete"
    assert Path(output, "README.md").exists()

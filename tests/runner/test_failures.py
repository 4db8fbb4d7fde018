"""The command, a real engine, and what machines do to them."""

import json
import os
import signal
import subprocess
import sys
import time

import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import yaml

import omni_batch
from omni_batch.config.load import ROOT

ROWS = 120


class Command:
    """The same command, to be run as often as a test likes."""

    def __init__(self, folder, model, poison=(), **run):
        self.folder, self.output = folder, folder / "out"
        rows = [{"text": f"row {index}", "poison": index in poison} for index in range(ROWS)]
        pq.write_table(pa.Table.from_pylist(rows), folder / "rows.parquet")
        job = {
            "model": {"name": model},
            "engine": {
                "max_num_seqs": 4,
                "dtype": "float32",
                "logits_processors": ["tests.runner.saboteur:Saboteur"],
            },
            "source": {"path": "rows.parquet"},
            "prompt": {"text": "{{ text }}", "additional_information": "poison"},
            "sampling": {"seed": 1, "max_tokens": 4, "ignore_eos": True},
            "output": {"path": "out", "part_rows": 50},
            "run": run,
        }
        (folder / "job.yaml").write_text(yaml.safe_dump(job))
        self.processes = []

    def start(self, *overrides, step_delay_s=0.0):
        process = subprocess.Popen(
            [sys.executable, "-m", "omni_batch", "job=job.yaml", *overrides],
            cwd=self.folder,
            env=os.environ | {"PYTHONPATH": str(ROOT), "STEP_DELAY_S": str(step_delay_s)},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        self.processes.append(process)
        return process

    def finish(self, *overrides):
        process = self.start(*overrides)
        return process.communicate(timeout=600)[0], process.returncode

    def wait_for_a_commit(self):
        def committed():
            return {
                path for path in self.output.rglob("*") if "journal" in path.parts or "data" in path.parts
            }

        before = committed()
        wait_until(lambda: any(path.is_file() for path in committed() - before))

    @property
    def summary(self):
        return json.loads((self.output / "summary.json").read_text())

    @property
    def rows(self):
        return pq.read_table(self.output / "data").to_pylist()


def wait_until(condition):
    deadline = time.monotonic() + 300
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def engine_of(process):
    return psutil.Process(process.pid).children()[0]


@pytest.fixture
def command(tmp_path, tiny_model):
    made = []
    yield lambda **settings: made.append(Command(tmp_path, tiny_model, **settings)) or made[0]
    for process in made[0].processes:
        process.kill()
        process.communicate()


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory, tiny_model):
    job = Command(tmp_path_factory.mktemp("unbroken"), tiny_model)
    printed, status = job.finish()
    assert status == 0, printed
    return job, printed


def test_a_run_prints_little_and_writes_only_its_output(unbroken):
    job, printed = unbroken
    assert [row["source_row"] for row in job.rows] == list(range(ROWS))
    assert "INFO" not in printed and printed.strip().endswith("out")
    assert "Initializing a V1 LLM engine" in next(job.output.glob(".omni_batch/logs/*")).read_text()
    assert sorted(path.name for path in job.folder.iterdir()) == ["job.yaml", "out", "rows.parquet"]


def test_a_finished_job_starts_no_worker_and_a_changed_one_is_refused(unbroken):
    job, _ = unbroken
    logs = set(job.output.glob(".omni_batch/logs/*"))

    assert job.finish("engine.max_num_seqs=9", "run.render_processes=5")[1] == 0
    assert job.summary["rows_computed"] == 0
    assert set(job.output.glob(".omni_batch/logs/*")) == logs
    printed, status = job.finish("sampling.max_tokens=5")
    assert status == 2 and "max_tokens" in printed


def test_signals_and_sigkill_leave_no_child_and_lose_no_row(command, unbroken):
    job = command()
    for number, status in [(signal.SIGTERM, 75), (signal.SIGKILL, -9)]:
        process = job.start(step_delay_s=0.3)
        job.wait_for_a_commit()
        children = psutil.Process(process.pid).children(recursive=True)
        printed, refused = job.finish()
        assert refused == 2 and "is working on rows" in printed
        engine_of(process).suspend()  # not even a frozen engine may stay behind
        process.send_signal(number)
        assert process.wait(60) == status
        wait_until(lambda children=children: all(map(is_gone, children)))
    assert job.summary["status"] == "stopped"

    assert job.finish()[1] == 0
    assert job.summary["rows_computed"] < ROWS
    assert job.rows == unbroken[0].rows


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGUSR1])
def test_a_signal_during_start_up_exits_75(command, number):
    job = command()
    process = job.start()
    wait_until(lambda: psutil.Process(process.pid).children())
    process.send_signal(number)
    assert process.wait(60) == 75


def test_a_killed_or_frozen_engine_or_render_process_is_replaced(command, unbroken):
    job = command(stall_timeout_s=6)
    process = job.start(step_delay_s=0.15)
    for harm in (
        lambda engine: engine.kill(),
        lambda engine: engine.suspend(),
        lambda engine: [renderer.kill() for renderer in engine.children()[1:]],
    ):
        job.wait_for_a_commit()
        engine = engine_of(process)
        harm(engine)
        wait_until(lambda engine=engine: is_gone(engine) or process.poll() is not None)
        time.sleep(2.5)  # for the commit of what that engine had finished

    assert process.wait(600) == 0
    assert job.summary["restarts"] >= 3
    assert job.rows == unbroken[0].rows


def test_a_row_that_kills_the_engine_is_isolated(command, unbroken):
    job = command(poison=[2])

    assert job.finish("source.limit=5", "run.max_error_rate=0.2")[1] == 0

    expected = [row["generation"] for row in unbroken[0].rows[:5]]
    assert [row["generation"] for row in job.rows] == [*expected[:2], None, *expected[3:]]
    assert job.rows[2]["error_stage"] == "engine" and "SIGABRT" in job.rows[2]["error"]


def test_an_engine_that_always_dies_fails_the_job_and_blames_no_row(command):
    job = command(poison=range(ROWS), max_restarts=1)
    printed, status = job.finish()
    assert status == 1 and "Gave up" in printed
    assert (job.summary["status"], job.summary["rows"]) == ("failed", 0)


def test_too_many_bad_rows_fail_the_job_and_only_they_are_retried(shared_engine, tiny_model, tmp_path):
    job = {
        "model": {"name": tiny_model},
        "source": {"data": [{"text": "x" * length} for length in (5, 300, 9)]},
        "prompt": {"text": "{{ text }}"},
        "sampling": {"max_tokens": 4},
        "output": {"path": str(tmp_path / "out")},
    }
    with pytest.raises(omni_batch.RunError, match="1 of 3 rows failed"):
        omni_batch.run(job, limits={"max_row_bytes": 100})
    before = pq.read_table(tmp_path / "out/data").to_pylist()

    summary = omni_batch.run(job, run={"retry_errors": True})

    after = summary.dataset().to_table().to_pylist()
    assert (summary["status"], summary["errors"], summary["rows_computed"]) == ("complete", 0, 1)
    assert (after[0], after[2]) == (before[0], before[2])

"""Arrays, on submitit's local executor."""

import signal
import subprocess
import sys

import psutil
import pytest
from submitit import AutoExecutor, SlurmExecutor

import omni_batch
from omni_batch.cluster import devices
from omni_batch.cluster.slurm import packed, resources, unpacked
from omni_batch.config.load import load_job
from tests.cluster.jobs import ROWS, assert_each_row_once, at_work, ended, started, summary, wait_for
from tests.stand_in import Backend

SECRET = "correct-horse-battery"


def test_a_requeued_task_keeps_its_rows_despite_overwrite(job, output):
    arguments = ("cluster=slurm", "cluster.launcher=local", "cluster.tasks=2", "run.overwrite=true")
    with started(job, *arguments, f"engine.hf_token={SECRET}") as process:
        psutil.Process(wait_for(lambda: at_work(output), process)[0].pid).send_signal(signal.SIGUSR2)
        assert ended(process)[0] == 0
    assert_each_row_once(output)
    assert summary(output)["rows_computed"] == ROWS
    state = b"".join(file.read_bytes() for file in output.rglob("*") if file.is_file())
    assert state.count(b"Requeued job") == 1
    assert SECRET.encode() not in state


def test_resources_come_from_the_job(job, tmp_path, monkeypatch):
    monkeypatch.setattr(devices, "engine_runs_on_cpu", lambda: False)
    monkeypatch.setattr(SlurmExecutor, "affinity", classmethod(lambda _: 2))
    arguments = ["cluster=slurm", "cluster.replicas=4", "engine.tensor_parallel_size=2", "cluster.mem_gb=64"]
    loaded = load_job(job, [*arguments, "cluster.sbatch={comment:'a; $b',exclusive:true,nice:5}"])
    executor = AutoExecutor(tmp_path, "slurm")
    executor.update_parameters(**resources(loaded))
    script = executor._executor._make_submission_file_text("true", "").splitlines()
    for flag in ("gpus-per-node=8", "cpus-per-task=64", "mem=64GB", "comment='a; $b'", "exclusive", "nice=5"):
        assert f"#SBATCH --{flag}" in script


def test_setup_runs_in_the_script_and_is_not_written_there(job, output, monkeypatch):
    def sbatch(executor, script):
        lines = [line for line in script.read_text().splitlines() if not line.startswith("srun")]
        printed.append(subprocess.check_output(["bash", "-c", "\n".join([*lines, "show"])], text=True))
        return ["echo", "Submitted batch job 1"]

    printed = []
    monkeypatch.setattr(SlurmExecutor, "affinity", classmethod(lambda _: 2))
    monkeypatch.setattr(SlurmExecutor, "_make_submission_command", sbatch)
    setup = [f"export KEY='{SECRET}  $x'", "show() {", 'echo "$KEY"', "}"]
    omni_batch.run(job, cluster={"kind": "slurm", "setup": setup, "wait": False})
    assert printed == [f"{SECRET}  $x\n"]
    assert list(output.rglob("*.sh"))
    assert SECRET.encode() not in b"".join(file.read_bytes() for file in output.rglob("*") if file.is_file())


def test_data_from_python_is_refused(job, output):
    with pytest.raises(omni_batch.JobError, match=r"source\.data"):
        omni_batch.run(job, cluster="slurm", source={"data": [{"n": 1}]})
    assert not output.exists()


def test_a_task_searches_its_path_in_the_submitters_order(job, monkeypatch):
    monkeypatch.setattr(sys, "path", ["own", *(usual := sys.path), "vendored"])
    text = packed(load_job(job))
    monkeypatch.setattr(sys, "path", [*usual])
    unpacked(text)
    assert (sys.path[0], sys.path[-1]) == ("own", "vendored")


def test_tasks_take_a_lambda_and_finish_an_update(job, output):
    cluster = {"kind": "slurm", "launcher": "local"}
    wanted = "no row"  # so that no engine is loaded
    prompt = {"function": lambda row: row["n"] == wanted}
    with pytest.MonkeyPatch.context() as patch:
        Backend().install(patch)
        omni_batch.run(job, prompt=prompt | {"text": "Earlier"})
    summary = omni_batch.run(job, prompt=prompt, cluster=cluster, run={"update": True})
    assert (summary["status"], summary["filtered"]) == ("complete", ROWS)
    assert [part.name[-11:] for part in (output / "data").iterdir()] == ["-v2.parquet"]

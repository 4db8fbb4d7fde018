"""What `run.overwrite` deletes, and what it must not."""

import json
import sys
from pathlib import Path
from types import SimpleNamespace

import huggingface_hub.constants
import pytest

import omni_batch
from omni_batch import JobError, RunError, Stopped, cli
from omni_batch import job as runner
from omni_batch.io.folder import Folder
from tests.stand_in import Backend

ROWS = 12


@pytest.fixture
def backend(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("model").mkdir()
    Path("rows.jsonl").write_text('{"q": "flaky"}\n' + '{"q": "a"}\n' * (ROWS - 1))
    job = {"model": {"name": "model"}, "source": {"path": "rows.jsonl"}, "prompt": {"user": "{{ q }}"}}
    Path("job.yaml").write_text(json.dumps(job | {"output": {"path": "out", "part_rows": 2}}))
    return Backend().install(monkeypatch)


def overwrite(**overrides):
    return omni_batch.run("job.yaml", run={"overwrite": True, "max_error_rate": 1}, **overrides)


def stopped(backend, **overrides):
    backend.stop_after = len(backend.works) + 6
    with pytest.raises(Stopped, match="the same command resumes"):
        overwrite(**overrides)


def test_the_same_command_resumes_an_unfinished_job_and_repeats_a_finished_one(backend):
    overwrite()
    stopped(backend)
    assert overwrite()["rows_computed"] == ROWS - 6
    assert overwrite()["rows_computed"] == ROWS


def test_an_unfinished_job_that_differs_is_deleted(backend):
    stopped(backend)
    assert overwrite(sampling={"max_tokens": 3})["rows_computed"] == ROWS


def test_no_error_row_outlasts_it(backend):
    backend.flaky = True
    assert omni_batch.run("job.yaml", run={"shard": "0/2"})["errors"] == 1
    backend.flaky = False
    summary = overwrite()
    assert (summary["errors"], summary["rows_computed"]) == (0, ROWS // 2 + 1)


def test_it_resumes_at_its_own_commit_though_the_hub_has_moved(backend, monkeypatch, tmp_path):
    heads = iter("abc")
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(
        huggingface_hub.HfApi, "repo_info", lambda *_, **__: SimpleNamespace(sha=next(heads) * 40)
    )

    def outcome(summary):
        return summary["job"]["stages"][0]["model"]["revision"][0], summary["rows_computed"]

    model = {"name": "org/model"}
    stopped(backend, model=model)
    assert outcome(overwrite(model=model)) == ("a", ROWS - 6)
    stopped(backend, model=model)
    assert outcome(overwrite(model=model, sampling={"max_tokens": 3})) == ("c", ROWS)


def test_a_failed_upload_costs_no_rows(backend, monkeypatch):
    def refuse(plan):
        raise RunError("cannot upload")

    with monkeypatch.context() as patch, pytest.raises(RunError, match="cannot upload"):
        patch.setattr(runner, "publish", refuse)
        overwrite()
    assert overwrite()["rows_computed"] == 0


def test_a_job_that_was_half_deleted_is_not_taken_for_an_unfinished_one(backend, monkeypatch):
    overwrite()
    delete = Folder.delete

    def failing(folder, names):
        is_data = any(name.startswith("data/") for name in names)
        delete(folder, names[:1] if is_data else names)
        if is_data:
            raise RunError("the storage is down")

    with monkeypatch.context() as patch, pytest.raises(RunError, match="is down"):
        patch.setattr(Folder, "delete", failing)
        overwrite()
    assert overwrite()["rows_computed"] == ROWS


def test_a_stopped_sweep_keeps_its_finished_jobs(backend, monkeypatch):
    def sweep():
        before = len(backend.works)
        with pytest.raises(SystemExit) as ended:
            cli.main()
        return ended.value.code, len(backend.works) - before

    monkeypatch.setattr(sys, "argv", ["", "-m", "job=job.yaml", "sampling.seed=1,2", "run.overwrite=true"])
    monkeypatch.setattr(cli.os, "_exit", sys.exit)
    backend.stop_after = ROWS + 3
    assert [sweep(), sweep(), sweep()] == [(75, ROWS + 3), (0, ROWS - 3), (0, 2 * ROWS)]


@pytest.mark.parametrize("path", ["out::v2", "file::out", "local:out", "ou[t]"])
def test_a_local_path_means_that_very_folder(backend, path):
    first = overwrite().dataset().to_table()
    overwrite(output={"path": path})
    other = overwrite(output={"path": path}, cluster={"replicas": 2}).dataset().to_table()
    assert Path(path, "summary.json").exists() and len(other) == ROWS
    assert omni_batch.run("job.yaml").dataset().to_table() == first != other


@pytest.mark.parametrize(
    "url", ["file://{}/out::v2", "file://{}/out::s3", "{}/out::memory://x", "file:{}/out::v2"]
)
def test_a_url_that_would_mean_another_folder_is_refused(backend, tmp_path, url):
    first = overwrite().dataset().to_table()
    with pytest.raises(JobError, match="`::` joins file systems"):
        overwrite(output={"path": url.format(tmp_path)})
    assert omni_batch.run("job.yaml").dataset().to_table() == first

"""tests/format_1/ was written by release 0.1.0, on the stand-in worker. It is never to be made again.

`half_done/` has all of its first stage. Of the second it has rows 0 to 7 in parts, two of them errors, and
rows 8, 10 and 14 in the journal. `unbroken.jsonl` is what that release gave when it was not stopped.
"""

import json
import os
import shutil
from contextlib import suppress
from pathlib import Path

import pytest

import omni_batch
from omni_batch import cli
from omni_batch.config.load import load_job
from omni_batch.records import Prompt
from omni_batch.reuse import count_reusable
from omni_batch.status import job_status
from tests.stand_in import Backend

FIXTURE = Path(__file__).with_name("format_1")
UNBROKEN = list(map(json.loads, (FIXTURE / "unbroken.jsonl").read_text().splitlines()))
HASHES = ("draft_request_hash", "final_request_hash")


@pytest.fixture
def backend(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(FIXTURE, tmp_path / "copy"))
    os.utime("rows.jsonl", (10**9, 10**9))  # the plan holds this time, and git does not
    return Backend().install(monkeypatch)


def run(**overrides):
    summary = omni_batch.run("job.yaml", **overrides)
    return summary, summary.dataset().to_table().to_pylist()


def without(names, rows):
    return [{name: value for name, value in row.items() if name not in names} for row in rows]


def test_its_status_is_read(backend):
    status = job_status("half_done")
    assert (status["status"], status["rows"], status["errors"]) == ("stopped", 11, 2)


@pytest.mark.parametrize("overrides", [{}, {"run.retry_errors": True}, {"cluster.replicas": 2}])
def test_it_resumes_whole(backend, overrides):
    summary, rows = run(**overrides)
    assert rows == UNBROKEN
    assert (summary["status"], summary["rows"], summary["errors"]) == ("complete", 16, 2)
    assert summary["rows_computed"] == 5


def test_half_done_it_serves_for_reuse(backend):
    summary, rows = run(output={"path": "new"}, run={"reuse": "half_done"})
    assert without(HASHES, rows) == without(HASHES, UNBROKEN)
    assert (summary["rows_reused"], summary["rows_computed"]) == (12 + 5, 7)


def test_a_dry_run_finds_its_answers(backend):
    job = load_job("job.yaml", overrides={"output.path": "new", "run.reuse": "half_done"})
    prompts = [Prompt([{"role": "user", "content": q}]) for q in ["six", "new", *["same"] * 5]]
    assert count_reusable(job, 0, prompts) == 1 + 4


def test_resumed_it_serves_for_reuse_whole(backend):
    run()
    summary, rows = run(output={"path": "new"}, run={"reuse": "half_done"})
    assert without(HASHES, rows) == without(HASHES, UNBROKEN)
    assert (summary["rows_reused"], summary["rows_computed"]) == (24, 0)


def test_a_first_stage_still_draws_with_the_same_seeds(backend):
    _, rows = run(output={"path": "new"})
    assert without(HASHES, rows) == without(HASHES, UNBROKEN)


def test_its_numbers_may_be_written_the_other_way(backend):
    integers = {"stages.0.sampling.temperature": 1, "stages.1.sampling.temperature": 0}
    assert run(**integers)[1] == UNBROKEN
    summary, rows = run(output={"path": "new"}, run={"reuse": "half_done"}, **integers)
    assert summary["rows_computed"] == 0
    assert rows == run(output={"path": "afresh"})[1]  # hashes and all


def test_its_earlier_parts_are_in_the_counts(backend):
    summary, _ = run()
    assert [summary[key] for key in ("filtered", "truncated", "unparsed")] == [2, 1, 2]


def test_it_grows_by_a_file_that_sorts_first(backend):
    Path("a.jsonl").write_text('{"q": "new"}\n')
    summary, rows = run(source={"path": ["a.jsonl", "rows.jsonl"]})
    assert rows[:-1] == UNBROKEN and rows[-1]["q"] == "new"
    assert (summary["status"], summary["rows_computed"]) == ("complete", 5 + 2)


def test_appended_lines_need_one_update_since_it_holds_no_hash(backend):
    def append(q):
        with open("rows.jsonl", "a") as file:
            file.write(json.dumps({"q": q}) + "\n")

    append("new")
    with pytest.raises(omni_batch.JobError, match=r"run\.update=true"):
        run()
    summary, rows = run(run={"update": True})
    assert without(HASHES, rows[:-1]) == without(HASHES, UNBROKEN)
    assert summary["rows_computed"] == 5 + 2
    append("newer")
    summary, grown = run()
    assert grown[:-1] == rows and summary["rows_computed"] == 2


def test_a_function_that_another_python_compiled_differently_needs_one_update(backend, monkeypatch):
    monkeypatch.setattr("omni_batch.functions.digest._digest", lambda texts: "other")
    with pytest.raises(omni_batch.JobError, match=r"run\.update=true"):
        run()
    summary, rows = run(run={"update": True})
    assert without(HASHES, rows) == without(HASHES, UNBROKEN)
    assert summary["rows_computed"] == 5


def test_it_is_shown_and_exported(backend, capsys):
    cli._dispatch(["show", "half_done", "-n", "1"])
    assert UNBROKEN[0]["final_generation"][:20] in capsys.readouterr().out
    run(export={"drafts": {"as": "messages", "stage": "draft"}})
    cli._dispatch(["export", "half_done", "final.as=messages"])
    good = [row for row in UNBROKEN if row["final_generation"]]
    for name, asked in (("drafts", "{q}"), ("final", "Check {draft_generation}")):
        lines = map(json.loads, Path(f"half_done/export/{name}.jsonl").read_text().splitlines())
        assert [line["messages"][0]["content"] for line in lines] == [asked.format(**row) for row in good]


@pytest.mark.parametrize("path", ["old", "new"])
def test_a_batch_file_with_audio_lines_resumes_and_is_reused_with_no_speech_column(backend, path):
    """Release 0.1.0 had no such column, and made error rows of those lines."""
    chats = [{"url": "/v1/chat/completions", "body": {"prompt": str(row)}} for row in range(9)]
    lines = [{"url": "/v1/audio/transcriptions", "body": {"file": "a.wav"}}, *chats]
    Path("batch.jsonl").write_text("".join(json.dumps({"custom_id": "a"} | each) + "\n" for each in lines))
    job = {"model": "model", "source": "batch.jsonl", "prompt": {"request": "body"}}
    job |= {"output": {"path": "old", "part_rows": 1}, "run": {"max_error_rate": 1}}
    backend.stop_after = 6 if path == "old" else None
    with pytest.MonkeyPatch.context() as patch, suppress(omni_batch.Stopped):
        patch.setattr("omni_batch.plan.output._asked_for", lambda source: [])
        omni_batch.run(job)
    old = list(omni_batch.read("old"))

    summary = omni_batch.run(job, output={"path": path}, run={"reuse": ["old"] if path == "new" else []})

    rows = list(omni_batch.read(path))
    assert (summary["status"], summary["errors"], len(backend.works)) == ("complete", 1, 9)
    assert all(row in without(["speech"], rows) for row in old) and ("speech" in rows[0]) == (path == "new")

"""No answer stops a job once the engine has given it. On the stand-in worker."""

import json
from pathlib import Path

import pytest

import omni_batch
from omni_batch.export.report import page
from tests import stand_in

TEXTS = ["", "\0", r'"\ud83d"', r'{"a": "\ud83d"}', "[" * 5000, "</script>\x1b[2J", "NaN", "null", '"whole"']


@pytest.fixture(autouse=True)
def echoing(tmp_path, monkeypatch):
    """The answer to the prompt `n` is the n-th of TEXTS."""
    monkeypatch.chdir(tmp_path)
    Path("model").mkdir()
    stand_in.Backend().install(monkeypatch, with_report=True)
    answer = stand_in.answer
    monkeypatch.setattr(stand_in, "answer", lambda n, *rest: answer(n, *rest) | {"generation": TEXTS[int(n)]})


def run(**job):
    return omni_batch.run(
        {"model": {"name": "model"}, "output": {"path": "out"}, "run": {"max_error_rate": 1}}, **job
    )


def test_they_are_parsed_written_back_and_reported():
    summary = run(
        source={"data": [{"chat": [{"role": "user", "content": str(n)}]} for n in range(len(TEXTS))]},
        prompt={"messages": "chat"},
        sampling={"structured_outputs": {"json": {"type": ["string", "object"]}}},
        output={"conversation": "chat"},
    )
    rows = summary.dataset().to_table().to_pydict()
    assert [chat[-1]["content"] for chat in rows["chat"]] == rows["generation"] == TEXTS
    assert rows["parsed"] == [*[None] * 6, "NaN", None, '"whole"'] and summary["unparsed"] == 6
    assert "whole" in Path("out/report.html").read_text()


def test_a_functions_error_about_one_holds_no_credential(monkeypatch):
    def judge(row):
        raise ValueError("the key open-sesame was refused")

    monkeypatch.setenv("JUDGE_API_KEY", "open-sesame")
    summary = run(source={"data": [{"q": 0}]}, prompt={"user": "{{ q }}"}, output={"function": judge})
    assert "the key *** was refused" in summary.dataset().to_table()["error"][0].as_py()


def test_a_request_that_no_response_fits_spoils_only_its_own_line():
    bodies = [{"messages": [{"role": "user", "content": "8"}], **odd} for odd in ({"echo": True}, {})]
    lines = [{"custom_id": "8", "method": "POST", "url": "/v1/chat/completions", "body": b} for b in bodies]
    Path("batch.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    run(source={"path": "batch.jsonl"}, prompt={"user": "{{ custom_id }}"})
    responses = map(json.loads, Path("out/responses.jsonl").read_text().splitlines())
    assert [each["response"]["status_code"] for each in responses] == [500, 200]


def test_a_report_that_cannot_be_made_fails_no_job(monkeypatch, caplog):
    monkeypatch.setattr(page, "examples", lambda *_, with_prompts: 1 / 0)
    assert run(source={"data": [{"q": 0}]}, prompt={"user": "{{ q }}"})["status"] == "complete"
    assert "report.html was not written: ZeroDivisionError" in caplog.text

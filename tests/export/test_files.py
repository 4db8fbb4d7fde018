"""Exports, of jobs that ran on the stand-in backend."""

import json
import random
from pathlib import Path

import pytest

import omni_batch
from omni_batch import cli
from omni_batch.export.subtitles import file_stem, joined, subtitle_text
from tests.stand_in import Backend

QUESTIONS = ["one", "refuse", "two \u00e9", "one"]


def rank(row):
    return {"rank": int(row["solve_generation"].rpartition("draw")[2])}


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("model").mkdir()
    Backend(random.Random(0)).install(monkeypatch, with_report=True)

    def run(prompt, data=None, **keys):
        solve = {"name": "solve", "prompt": prompt, "sampling": {"n": 3}}
        solve["function"] = {"call": rank, "columns": {"rank": "int64"}}
        judge = {"name": "judge", "prompt": {"text": "{{ solve_generation }}"}, "sampling": {"n": 2}}
        job = {"model": {"name": "model"}, "stages": [solve, judge], "run": {"max_error_rate": 1}}
        source = {"data": data or [{"q": each} for each in QUESTIONS]}
        return omni_batch.run(job, source=source, output={"path": "out", "part_rows": 3}, **keys)

    return run


def lines(name):
    return list(map(json.loads, Path(f"out/export/{name}.jsonl").read_text().splitlines()))


def test_conversations_and_pairs_load_in_datasets(run):
    import datasets

    export = {
        "every": {"as": "messages", "stage": "solve"},
        "sft": {"as": "messages", "stage": "solve", "best": "solve_rank", "where": "q == 'one'"},
        "dpo": {"as": "preference", "stage": "solve", "best": "solve_rank"},
        "failed": {"where": "judge_error", "best": "-sample"},
    }
    summary = run({"system": "Be brief.", "user": "{{ q }}"}, export=export)

    rows = summary.dataset().to_table().sort_by("solve_rank").to_pylist()
    asked = [[{"role": "system", "content": "Be brief."}, {"role": "user", "content": q}] for q in QUESTIONS]
    said = [
        [
            [{"role": "assistant", "content": row["solve_generation"]}]
            for row in rows
            if row["source_row"] == n
        ]
        for n in range(4)
    ]
    assert summary["exports"] == {"every": 9, "sft": 2, "dpo": 3, "failed": 1}
    assert lines("sft") == [{"messages": asked[n] + said[n][-1]} for n in (0, 3)]
    pairs = [{"prompt": asked[n], "chosen": said[n][-1], "rejected": said[n][0]} for n in (0, 2, 3)]
    loaded = datasets.Dataset.from_json("out/export/dpo.jsonl", cache_dir="cache")
    assert loaded.to_list() == pairs
    assert [(row["q"], row["sample"]) for row in lines("failed")] == [("refuse", 0)]


def test_the_command_needs_only_the_output(run, capsys):
    Path("prompt.txt").write_text("Say {{ q }}")
    run({"user_file": "prompt.txt"})
    Path("model").rmdir()
    arguments = ["export", "out", "sft.as=messages", "sft.stage=solve", "sft.where=q == 'two \u00e9'"]

    Path("prompt.txt").write_text("Do not say {{ q }}")
    cli._dispatch(arguments)

    assert "exported sft: 3" in capsys.readouterr().out
    assert {line["messages"][0]["content"] for line in lines("sft")} == {"Say two \u00e9"}


def test_raw_texts_and_images_take_their_own_layouts(run):
    Path("a.png").write_text("")
    export = {"sft": {"as": "messages", "stage": "solve", "best": "-solve_rank"}}
    run({"text": "{{ q }}"}, [{"q": "one"}], export=export)
    assert lines("sft") == [{"prompt": "one", "completion": "one~draw0"}]

    run({"user": "?", "images": "image"}, [{"image": "a.png"}], export=export, **{"run.overwrite": True})
    (line,) = lines("sft")
    assert line["images"] == [str(Path("a.png").resolve())]
    assert [[part["type"] for part in turn["content"]] for turn in line["messages"]] == [
        ["image", "text"],
        ["text"],
    ]


def test_an_export_is_written_again_only_if_it_changed_and_goes_with_its_job(run):
    prompt = {"user": "{{ q }}"}
    assert run(prompt, export={"a": {}})["exports"] == {"a": 24}
    assert run(prompt, export={"a": {}, "b": {"best": "1"}})["exports"] == {"b": 4}
    assert run(prompt, export={"a": {"where": "q == 'one'"}})["exports"] == {"a": 12}
    run({"user": "{{ q }}!"}, **{"run.overwrite": True})
    assert not list(Path("out").glob("export/*"))


def test_subtitles_keep_text_as_text_and_say_an_overlap_once():
    first = [{"start": 0, "end": 9.5, "text": "a --> <b>\n\nc"}]
    second = [{"start": 8, "end": 9.6, "text": "c"}, {"start": 9.4, "end": 3661.0004, "text": "d & e"}]
    segments = joined([first, second])

    assert subtitle_text(segments, "vtt") == (
        "WEBVTT\n\n00:00:00.000 --> 00:00:09.500\na --&gt; &lt;b&gt; c\n\n"
        "00:00:09.500 --> 01:01:01.000\nd &amp; e\n"
    )
    assert subtitle_text(segments, "srt").split("\n\n")[1] == "2\n00:00:09,500 --> 01:01:01,000\nd & e\n"
    names = ["day 1/talk.wav", "/../../etc/x.mp3", None, "a\0b"]
    assert [file_stem(name, 7) for name in names] == ["day 1/talk", "etc/x", "000007", "000007"]

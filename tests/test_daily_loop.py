"""A job on one line, a look at its rows, and an estimate, on the stand-in backend."""

import json
import random
import re
import shlex
import subprocess
from pathlib import Path

import pytest

import omni_batch
from omni_batch import JobError, Stopped, cli
from omni_batch.config.load import load_command
from tests.stand_in import Backend

LINE = ["model=model", "source=rows.jsonl", "output=out"]
HOSTILE = "[bold red]x[/] \x1b]0;title\x07"


@pytest.fixture
def backend(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COLUMNS", "200")
    Path("model").mkdir()
    write_rows(["one", "refuse", HOSTILE, *map(str, range(30))])
    return Backend().install(monkeypatch)


def write_rows(questions):
    Path("rows.jsonl").write_text("".join(json.dumps({"q": each}) + "\n" for each in questions))


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("What's {{ q }}?", "What's {{ q }}?"),
        ("'What's {{ q }}?'", "What's {{ q }}?"),
        ("'{{ q }}'", "{{ q }}"),
        ("{{ q }}", "{{ q }}"),
        ("Well, then", "Well, then"),
        ("[list]", "[list]"),
        ('Say "a=b" for ${x} {{ q }}', 'Say "a=b" for ${x} {{ q }}'),
    ],
)
def test_a_prompt_is_taken_as_it_was_meant(typed, meant):
    job = load_command([*LINE, f"prompt.user={typed}", "source.limit=2"])
    assert (job.stages[0].prompt.user, job.stages[0].model.name) == (meant, "model")
    assert (job.source.path, job.source.limit, job.output.path) == (["rows.jsonl"], 2, "out")


@pytest.mark.parametrize("value", ["it's", 'a "b" (c)', "{{ `x` }} \\ it's $HOME"])
def test_a_quoting_error_shows_a_line_that_works_in_a_shell(value):
    with pytest.raises(JobError, match="write:") as refusal:
        load_command([*LINE, "prompt.user=x", f"output.prefix={value}"])
    line = str(refusal.value).splitlines()[-1]
    argument = subprocess.run(["sh", "-c", f"printf %s {line}"], capture_output=True, text=True).stdout
    assert load_command([*LINE, "prompt.user=x", argument]).output.prefix == value


def test_a_bare_job_file_with_shorthands_prints_its_first_answers(backend, capsys):
    Path("job.yaml").write_text(
        "model: model\nsource: rows.jsonl\noutput: out\nprompt: {user: 'Say {{ q }}'}\n"
    )
    cli._dispatch(["job.yaml", "source.limit=30"])
    printed = capsys.readouterr().out
    assert "Say one~draw" in printed and "complete: 30 of 30" in printed and "\x1b" not in printed
    with pytest.raises(JobError, match="quote them together"):
        cli._dispatch(shlex.split("job.yaml prompt.user=Say more"))


def test_show_and_read_give_the_rows_of_a_job_that_is_not_done(backend, capsys):
    job = {"model": "model", "source": "rows.jsonl", "output": "out", "prompt": {"user": "Say {{ q }}"}}
    backend.stop_after = 20
    with pytest.raises(Stopped):
        omni_batch.run(job)
    unsealed = list(omni_batch.read("out"))
    cli._dispatch(["show", "out", "-n", "2"])
    assert not Path("out/data").exists() and len(unsealed) >= 20
    assert re.findall(r"row (\d+)", capsys.readouterr().out) == [
        str(row["source_row"]) for row in unsealed[:2]
    ]

    whole = omni_batch.run(job).dataset().to_table().to_pylist()
    assert list(omni_batch.read("out")) == whole and all(row in whole for row in unsealed)
    assert [row["q"] for row in omni_batch.read("out", errors=True)] == ["refuse"]
    cli._dispatch(["show", "out", "--where", "source_row in (1, 2)"])
    printed = capsys.readouterr().out
    assert re.search(r"user +Say refuse *\n *error +validate: the stand-in refuses", printed)
    assert printed.count("[bold red]x[/] \\x1b]0;title\\x07") == 2 and "\x1b" not in printed


@pytest.mark.parametrize("format", ["parquet", "arrow"])
def test_an_estimate_holds_what_the_full_run_gives(backend, capsys, format):
    chance = random.Random(0)
    words = [chance.randbytes(3).hex() for _ in range(2000)]
    write_rows(" ".join(chance.choices(words, k=int(chance.lognormvariate(3, 0.7)) + 1)) for _ in range(900))
    stages = [
        {"name": "a", "prompt": {"user": "{{ q }}"}, "sampling": {"n": 2}},
        {"name": "b", "prompt": {"user": "{{ a_generation }}"}},
    ]
    job = {
        "model": "model",
        "source": "rows.jsonl",
        "output": {"path": "out", "format": format},
        "stages": stages,
    }

    figures = omni_batch.run(job, run={"estimate": 100})

    assert len(backend.works) == 300 and not Path("out").exists()
    assert "For all 900 rows, from 100" in capsys.readouterr().out
    tokens = omni_batch.run(job)["tokens"]
    size = sum(file.stat().st_size for file in Path("out/data").iterdir())
    for key, found in {
        "prompt_tokens": tokens["prompt"],
        "output_tokens": tokens["output"],
        "output_bytes": size,
    }.items():
        assert figures[key]["low"] <= found <= figures[key]["high"] < 2 * found, key

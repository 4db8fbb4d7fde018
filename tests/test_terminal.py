"""What the command prints, and that being unable to print stops nothing. On the stand-in worker."""

import json
import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from omni_batch import RunError, cli
from omni_batch import job as runner
from omni_batch.config.load import ROOT
from tests.stand_in import Backend

ON_STAND_IN = """
import pytest, omni_batch.cli, tests.stand_in
tests.stand_in.Backend().install(pytest.MonkeyPatch())
omni_batch.cli.main()
"""
SCHEMA = {"json": {"properties": {"answer": {"type": "string"}}}}


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    """Runs in this process, and returns the exit status and what was printed."""
    monkeypatch.chdir(tmp_path)
    Path("model").mkdir()
    Path("rows.csv").write_text("q\na\nlong\nlong too\nwide\nskip\nskip too\nskip three\n")
    job = {"model": {"name": "model"}, "source": {"path": "rows.csv"}, "prompt": {"user": "{{ q }}"}}
    Path("job.yaml").write_text(json.dumps(job | {"output": {"path": "out", "part_rows": 3}}))
    Backend().install(monkeypatch, with_report=True)
    monkeypatch.setattr(cli.os, "_exit", sys.exit)

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["omni-batch", *arguments])
        with pytest.raises(SystemExit) as ended:
            cli.main()
        return ended.value.code, "".join(capsys.readouterr())

    return run


def test_unparsed_filtered_and_truncated_rows_are_counted(command):
    job = json.loads(Path("job.yaml").read_text())
    job["prompt"] |= {"truncate": "left", "function": "tests.stand_in:without_skips"}
    Path("job.yaml").write_text(json.dumps(job | {"sampling": {"structured_outputs": SCHEMA, "n": 2}}))
    command("job=job.yaml", "run.shard=1/2")
    for _ in range(2):  # and again, with nothing to compute
        status, printed = command("job=job.yaml")
        assert (
            status == 0 and "4 JSON answers not parsed, 3 rows filtered out, 1 prompts truncated" in printed
        )
    summary = json.loads(Path("out/summary.json").read_text())
    assert [summary[key] for key in ("unparsed", "filtered", "truncated")] == [4, 3, 1]
    assert "Not parsed" in Path("out/report.html").read_text()


@pytest.mark.parametrize(
    "redirection", ["<&- >&- 2>&-", ">/dev/full 2>/dev/full", ""], ids=["closed", "full", "pipe"]
)
def test_a_job_finishes_with_nowhere_to_print(command, redirection):
    Path("talker.py").write_text("def talk(row):\n    print(row, flush=True)\n    return True\n")
    unread, pipe = os.pipe()
    os.close(unread)
    python = [sys.executable, "-c", ON_STAND_IN, "job=job.yaml", "prompt.function=talker:talk"]
    done = subprocess.run(
        ["sh", "-c", f'exec "$@" {redirection}', "sh", *python],
        env=os.environ | {"PYTHONPATH": str(ROOT)},
        stdout=pipe,
        stderr=pipe,
    )
    os.close(pipe)
    summary = json.loads(Path("out/summary.json").read_text())
    assert (done.returncode, summary["status"], summary["errors"]) == (0, "complete", 0)


@pytest.mark.parametrize(
    "arguments",
    [
        ["job="],
        ["job=job.yaml", "="],
        ["job=job.yaml", "stages=[[]]", "prompt=null"],
        ["job=job.yaml", "sampling.n=many"],
        ["job=job.yaml", "sampling.max_tokens=[1]"],
        ["job=job.yaml", "sampling.logprobs=yes", "output.include=[logprobs]"],
        ["job=job.yaml", "sampling.structured_outputs.json={type:[[]]}"],
        ["job=job.yaml", "output.path=${output.path}"],
        ["job=job.yaml", "output.path=rows.csv/inside"],
        ["job=job.yaml", "output.path=" + "x" * 300],
        ["job=job.yaml", "model.name=./" + "x" * 300],
        ["job=job.yaml", "model.name='~nobody-at-all/model'"],
        ["job=job.yaml", "prompt.user='\udcff'"],
        ["-m", "job=job.yaml", "sampling.seed=range(1,2,0)"],
        ["status"],
        ["status", "rows.csv"],
        ["status", "damaged"],
        ["job=job.yaml", "output.path=damaged"],
        ["job=job.yaml", "run.reuse=damaged"],
        ["doctor", "now"],
    ],
    ids=lambda arguments: ascii(arguments[-1][:40]),
)
def test_wrong_input_ends_in_a_message(command, arguments):
    Path("damaged/.omni_batch").mkdir(parents=True)
    Path("damaged/.omni_batch/plan.json").write_text('{"format_version": 1}')
    status, printed = command(*arguments)
    assert status in (1, 2) and printed.startswith("omni_batch: ") and "Traceback" not in printed


def test_files_that_were_passed_over_are_counted_and_named(command):
    Path("folder").mkdir()
    Path("rows.csv").rename("folder/rows.csv")
    Path("folder/paper.pdf").write_text("%PDF")
    status, printed = command("job=job.yaml", "source.path=folder")
    assert status == 0 and "passed over in the source: 1, such as paper.pdf" in printed
    skipped = json.loads(Path("out/summary.json").read_text())["source"]["skipped"]
    assert skipped == {"count": 1, "examples": ["paper.pdf"]}


def test_a_fault_of_our_own_is_a_message_too_and_is_recorded(command, monkeypatch):
    def broken(*_):
        raise KeyError("\x1b[2J https://me:password@example.org")

    monkeypatch.setattr(runner, "run_rows", broken)
    status, printed = command("job=job.yaml")
    assert status == 1 and "KeyError" in printed and "Traceback" not in printed and "password" not in printed
    assert json.loads(Path("out/summary.json").read_text())["status"] == "failed"
    monkeypatch.setenv("OMNI_BATCH_TRACEBACK", "1")
    assert "in broken" in command("job=job.yaml")[1]


def test_doctor_gives_the_exit_status(command, monkeypatch):
    def failing():
        raise RunError("a check failed")

    for doctor, expected in (
        (lambda: print("all well"), (0, "all well\n")),
        (failing, (1, "omni_batch: a check failed\n")),
    ):
        monkeypatch.setitem(sys.modules, "omni_batch.doctor", SimpleNamespace(doctor=doctor))
        assert command("doctor") == expected


def test_shell_text_is_in_no_file_and_no_folders_name(command):
    shell = [
        "cluster.setup=['export KEY=hunter1'],['export KEY=hunter2']",
        "cluster.sbatch.export='ALL,KEY=hunter3'",
    ]
    status, printed = command("-m", "job=job.yaml", *shell)
    files = [file for file in Path("out").rglob("*") if file.is_file()]
    assert status == 0 and sum(file.name == "report.html" for file in files) == 2
    assert "hunter" not in printed + "".join(f"{file} {file.read_text('latin-1')}" for file in files)

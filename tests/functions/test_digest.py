import json
import os
import subprocess
import sys
from contextlib import nullcontext
from functools import partial

import pytest

from omni_batch import JobError
from omni_batch.config.function import FunctionConfig
from omni_batch.functions import describe
from omni_batch.plan.identity import _digest
from tests.jobs import planned, work

RULES = """LIMIT = 3
def short(text, margin=1):
    return len(text) < LIMIT + margin
def once(row):
    return short(row["q"])
def twice(row):
    return len(row["q"]) < len(row) + LIMIT
def other(row):
    return len(row["q"]) > len(row) + LIMIT
"""
HASHED_BY_RELEASE_0_1_0 = {"once": "7b50a77ca76be90a", "twice": "ede426d9ebb05536"}


@pytest.mark.parametrize(
    ("old", "new"),
    [("LIMIT = 3", "LIMIT = 4"), ("margin=1", "margin=2"), ("< LIMIT", "<= LIMIT"), ('"q"', '"r"')],
)
def test_a_function_with_no_source_is_compared(old, new):
    def described(text):
        exec(text, names := {"__name__": "typed"})
        return describe(FunctionConfig(call=partial(names["once"])), "")

    assert described(RULES) == described("\n\n" + RULES) != described(RULES.replace(old, new))


@pytest.mark.parametrize(
    ("name", "edit"),
    [
        ("once", None),
        ("once", ("LIMIT = 3", "LIMIT = 4")),
        ("once", ("margin=1", "margin=2")),
        ("once", ('short(row["q"])', 'short(row["r"])')),
        ("twice", None),
        ("twice", ("LIMIT = 3", "LIMIT = 4")),
    ],
)
def test_a_plan_of_the_first_release_tells_an_edit(tmp_path, monkeypatch, name, edit):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "old_rules", raising=False)
    (tmp_path / "old_rules.py").write_text(RULES.replace(*edit) if edit else RULES)
    work(planned(tmp_path, output={"function": f"old_rules:{name}"}))
    record = json.loads((file := tmp_path / "out/.omni_batch/plan.json").read_text())
    digest = HASHED_BY_RELEASE_0_1_0[name]
    record["settings"]["output.function.source"] = [_digest(digest), f'"{digest}"']
    del record["settings"]["output.function.dependencies"]
    file.write_text(json.dumps(record))

    with pytest.raises(JobError, match=r"function\.source: was") if edit else nullcontext():
        assert planned(tmp_path, output={"function": f"old_rules:{name}"}).digest == record["digest"]


SUBMIT = """
import sys
from pathlib import Path
from omni_batch.cluster.slurm import packed
from tests.jobs import planned
import words
EVEN = [0, 2]
class Keep:
    def __call__(self, row):
        return row["id"] in EVEN
def named(row):
    return words.is_small(row["id"]) and row["id"] in EVEN
prompt = {"user": "{{ id }}", "function": Keep()}
print(packed(planned(Path.cwd(), prompt=prompt, output={"function": lambda row: named(row)}).job))
"""
TASK = """
import sys
from omni_batch.cluster.slurm import unpacked
from omni_batch.plan import make_plan
job = unpacked(sys.argv[1])
stored = open("out/.omni_batch/plan.json").read()
make_plan(job, lambda source: None)
assert stored == open("out/.omni_batch/plan.json").read()
print([[f.call({"id": n}) for n in range(3)] for f in (job.stages[0].prompt.function, job.output.function)])
"""


def test_a_slurm_task_finds_its_plan_without_the_script(tmp_path):
    def python(*arguments):
        environment = {**os.environ, "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
        command = [sys.executable, "-B", *arguments]
        return subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)

    (folder := tmp_path / "code").mkdir()
    (folder / "submit.py").write_text(SUBMIT)
    (folder / "words.py").write_text("def is_small(n):\n    return n < 2\n")
    job = python("code/submit.py").stdout.strip()
    (folder / "submit.py").unlink()
    task = python("-c", TASK, job)
    assert task.stdout.strip() == "[[True, False, True], [True, False, False]]", task.stderr
    (folder / "words.py").write_text("def is_small(n):\n    return n < 3\n")
    assert "words.py, which is missing or was edited" in python("-c", TASK, job).stderr

import sys

import pytest

from omni_batch import JobError
from omni_batch.config.function import FunctionConfig
from omni_batch.functions import describe

DATA = [{"q": text, "number": number} for number, text in enumerate("abcde")]
LENIENT = {"max_error_rate": 1}


def test_filtering_and_reshaping_before_the_prompt(run_rows, job):
    def prepare(row):
        if row["q"] == "b":
            return False
        return {"a": {"q": "A", "share": 1}, "c": {"share": "text"}, "d": {"other": 1}}[row["q"]]

    prompt = {"user": "{{ q }}{{ share }}", "function": {"call": prepare, "columns": {"share": "int32"}}}
    rows = run_rows(job, DATA, prompt=prompt, run=LENIENT, output={"include": ["rendered_prompt"]})
    good, filtered, misfit, undeclared, raised = rows
    assert [row["q"] for row in rows] == list("abcde")
    assert [row["filtered"] for row in rows] == [False, True, False, False, False]
    assert "user: A1\n" in good["rendered_prompt"]
    assert filtered["generation"] is filtered["error"] is None
    assert "'text' is not of type int32" in misfit["error"]
    assert "prompt.function.columns" in undeclared["error"]
    assert raised["error"].startswith("prompt.function: KeyError: 'e' (test_functions.py:")
    assert raised["error_stage"] == "function"
    assert (run_rows.summary["rows_computed"], run_rows.summary["errors"]) == (1, 3)


def test_columns_and_filtering_after_the_answer_also_on_reused_rows(run_rows, job, tmp_path):
    def grade(row):
        if row["q"] == "e":
            return {"generation": "mine"}
        return row["q"] != "b" and {
            **row,
            "grade": {"share": 6 / (3 - row["number"]), "text": [row["generation"]]},
        }

    job["embeddings"] = {"vec": {}}
    function = {"call": grade, "columns": {"grade": {"share": "float64", "text": ["string"]}}}
    plain = run_rows(job, DATA, output={"path": tmp_path / "old"})
    for run in (LENIENT, {**LENIENT, "reuse": str(tmp_path / "old")}):
        good, filtered, _, raised, changed = run_rows(job, DATA, output={"function": function}, run=run)
        assert good["grade"] == {"share": 2, "text": [plain[0]["generation"]]}
        assert (good["filtered"], filtered["filtered"], filtered["generation"]) == (
            False,
            True,
            plain[1]["generation"],
        )
        assert "ZeroDivisionError" in raised["error"]
        assert raised["generation"] is raised["vec"] is raised["grade"] is None
        assert "changed 'generation'" in changed["error"]
        assert run_rows.summary["errors"] == 2
    assert run_rows.summary["rows_reused"] == 5


def test_a_filtered_row_skips_later_stages(run_rows, job):
    stages = [
        {"name": "one", "prompt": {"user": "{{ q }}", "function": lambda row: row["number"] == 0}},
        {"name": "two", "prompt": {"user": "{{ one_generation }}"}},
    ]
    rows = run_rows({**job, "prompt": None, "stages": stages}, DATA[:2])
    assert [(row["two_filtered"], bool(row["two_generation"]), row["two_error"]) for row in rows] == [
        (False, True, None),
        (True, False, None),
    ]


@pytest.mark.parametrize("key", ["prompt", "output"])
def test_a_resume_compares_the_source(run_rows, job, tmp_path, monkeypatch, key):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    job.setdefault(key, {})["function"] = "my_rules:keep"

    def run(limit, remark=""):
        functions = "def small(n):\n    return n < LIMIT\ndef keep(row):\n    return small(row['number'])\n"
        (tmp_path / "my_rules.py").write_text(f"{remark}LIMIT = {limit}\n{functions}")
        sys.modules.pop("my_rules", None)
        return [row["filtered"] for row in run_rows(job, DATA[:3], output={"path": tmp_path / "out"})]

    assert run(2) == run(2, "# a remark\n") == [False, False, True]
    assert run_rows.summary["rows_computed"] == 0
    with pytest.raises(JobError, match=rf"{key}\.function\.source: was"):
        run(10)


def test_lambdas_and_closures_are_told_apart():
    def below(limit):
        return lambda row: row["n"] < limit

    functions = [below(1), below(1), below(2), lambda row: row["n"] > 1, lambda row: row["n"] >= 1]
    sources = [describe(FunctionConfig(call=function), "")["source"] for function in functions]
    assert sources[0] == sources[1]
    assert len(set(sources)) == 4


@pytest.mark.parametrize(
    ("function", "message"),
    [
        ("json.loads", "expected module:function"),
        ("no_such_module:f", "cannot import no_such_module:f"),
        ("json:__name__", "not a function"),
        ({"call": "json:loads", "columns": {"x": "text"}}, "'text' is not a type"),
        ({"call": "json:loads", "columns": {"generation": "string"}}, "two output columns"),
        ({"call": "json:loads", "reads": "numbre"}, "Did you mean 'number'"),
    ],
)
def test_wrong_functions(run_rows, job, function, message):
    with pytest.raises(JobError, match=message):
        run_rows(job, DATA, output={"function": function})


@pytest.mark.parametrize(
    ("file", "old", "new", "is_noticed"),
    [
        ("my_rules", '["a"]', '["a", "b"]', True),
        ("my_words", "lower()", "upper()", True),
        ("my_words", "'x': 1", "'x': 2", True),
        ("my_words", "return 0", "return 1", False),
        ("my_rules", "# a remark", "# another", False),
    ],
)
def test_a_resume_compares_what_the_function_uses(tmp_path, monkeypatch, file, old, new, is_noticed):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    files = {
        "my_rules": 'from my_words import clean\nBAD = ["a"]  # a remark\nSEEN = []\n'
        "def keep(row):\n    SEEN.append(row)\n    return clean(row) not in BAD\n",
        "my_words": "SAME = {'x': 1}\ndef clean(text):\n    return SAME.get(text, text.lower())\n"
        "def unused():\n    return 0\n",
    }

    def described():
        for name, text in files.items():
            (tmp_path / f"{name}.py").write_text(text)
            monkeypatch.delitem(sys.modules, name, raising=False)
        return describe(FunctionConfig(call="my_rules:keep"), "")

    before = described()
    sys.modules["my_rules"].keep("text")
    assert describe(FunctionConfig(call="my_rules:keep"), "") == before
    files[file] = files[file].replace(old, new)
    assert (described() != before) == is_noticed

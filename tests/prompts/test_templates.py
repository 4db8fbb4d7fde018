import subprocess
import sys

import pyarrow as pa
import pytest

from omni_batch.config.schema import PromptConfig
from omni_batch.errors import JobError, RowError


def test_cells_stay_text(build):
    cells = ["${x}", "{{ 7*7 }}", "<script>&'\"", "None", " a\r\n"]
    assert [prompt.text for prompt in build({"q": cells}, text="{{ q }}\n")] == [f"{c}\n" for c in cells]


@pytest.mark.parametrize(
    "template",
    [
        "{{ q }}",
        "{{ 'a' ~ q }}",
        "{{ q | upper }}",
        "{{ '%s' % q }}",
        "{{ '{}'.format(q) }}",
        "{{ options | join(',') }}",
        "{{ options }}",
        "{{ meta.a }}",
        "{{ meta.get('a') }}",
        "{{ blob.a }}",
        "{{ blob }}",
    ],
)
def test_a_null_is_a_row_error_and_never_the_word_none(build, template):
    columns = {
        "q": [None, "x"],
        "options": [["x", None], ["x"]],
        "meta": [{"a": None}, {"a": "x"}],
        "blob": pa.array(['{"a": null}', '{"a": "x"}'], pa.json_()),
    }
    bad, good = build(columns, text=template)
    assert isinstance(bad, RowError) and bad.stage == "template"
    assert "x" in good.text.lower()


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        ("{% if hint %}{{ hint }}{% endif %}.", "."),
        ("{% if hint is not none and hint != none %}{{ hint }}{% endif %}.", "."),
        ("{{ hint | default('no') }} {{ hint or 'no' }}", "no no"),
        ("{{ [hint, '<é>'] | tojson }}", '[null, "<é>"]'),
        ("{{ row['a b'] }} {{ range }} {{ meta.items }} {{ txt }}", "1 2 3 é"),
    ],
)
def test_what_templates_can_say(build, template, expected):
    columns = {"hint": [None], "a b": [1], "range": [2], "meta": [{"items": 3}], "txt": ["é".encode()]}
    assert build(columns, text=template)[0].text == expected


@pytest.mark.parametrize("template", ["{{ q.__class__ }}", "{{ q.append(1) }}", "{{ range(10**9) | list }}"])
def test_templates_are_sandboxed(build, template):
    assert build({"q": [[1]]}, text=template)[0].stage == "template"


@pytest.mark.parametrize(
    ("prompt", "message"),
    [
        ({"user": "{{ qestion }}"}, r"prompt.user .*'qestion'.* question, id\. Did you mean 'question'"),
        ({"user": "x", "images": "imag"}, "prompt.images names the column 'imag'"),
        ({"user": "x", "per_row": {"priority": "p"}}, "prompt.per_row.priority"),
        ({"user": "x", "images": "id"}, "type int64"),
        ({"user": "a\n{{ question"}, "prompt.user, line 2"),
        ({"user": "{{ question | uper }}"}, "uper"),
        ({"user": "{% include 'x' %}"}, "cannot include"),
        ({"user": "{{ row }}"}, "in quotes"),
        ({"user_file": "missing.j2"}, "prompt.user_file: cannot read missing.j2"),
    ],
)
def test_a_wrong_job_is_refused_before_any_row(build, prompt, message):
    with pytest.raises(JobError, match=message):
        build({"question": ["q"], "id": [1]}, **prompt)


@pytest.mark.parametrize(
    "prompt",
    [
        {"text": "a", "system": "b"},
        {"user": "a", "system": "b", "system_file": "c"},
        {"embeds": "a", "images": "b"},
    ],
)
def test_a_key_that_would_do_nothing_is_refused(prompt):
    with pytest.raises(ValueError, match=list(prompt)[-1]):
        PromptConfig(**prompt)


def test_templates_in_files(build, shown, tmp_path):
    (tmp_path / "system").write_text("Be {{ mood }}.\n")
    (tmp_path / "user").write_text("Why?\n")
    files = {f"{role}_file": str(tmp_path / role) for role in ("system", "user")}
    assert shown(build({"mood": ["brief"]}, **files)[0]) == [("system", "Be brief."), ("user", "Why?")]


def test_a_constant_prompt_still_gives_one_for_each_row(build):
    assert [prompt.text for prompt in build({"id": [1, 2]}, text="hi")] == ["hi", "hi"]
    assert build({"q": pa.array([], pa.string())}, text="{{ q }}") == []


def test_text_that_is_not_utf8_spoils_only_its_row(build):
    bad, good = build({"q": pa.array([b"\xff", b"ok"]).view(pa.string())}, text="{{ q }}")
    assert (bad.stage, good.text) == ("read", "ok")


def test_prompts_and_fetching_import_nothing_heavy():
    code = "import sys, omni_batch.prompts, omni_batch.media.fetch; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"torch", "vllm", "datasets", "av"} & set(modules)

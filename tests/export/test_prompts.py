"""An export's prompts are the ones that were answered, and a stored plan runs no code and opens no file."""

import json
import sys
from pathlib import Path

import pytest

import omni_batch
from omni_batch import JobError, cli
from omni_batch import job as job_module
from tests.stand_in import Backend

PLAN = Path("out/.omni_batch/plan.json")
SFT = {"sft": {"as": "messages"}}
EXPORT = ["export", "out", "sft.as=messages"]
PICTURED = [{"q": "one", "image": "a.png"}]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    Path("model").mkdir()
    Path("a.png").write_text("")
    Path("prompt.txt").write_text("Say {{ q }}\n")
    Path("shaping.py").write_text("def shout(row):\n    return {'q': row['q'].upper()}\n")
    Backend().install(monkeypatch)
    yield
    sys.modules.pop("shaping", None)


def run(data, **job):
    base = {"model": "model", "output": "out", "sampling": {"temperature": 0}}
    return omni_batch.run(base | job, source={"data": data})


def lines(name="sft"):
    return list(map(json.loads, Path(f"out/export/{name}.jsonl").read_text().splitlines()))


def asked():
    contents = [line["messages"][0]["content"] for line in lines()]
    return [each if isinstance(each, str) else each[-1]["text"] for each in contents]


def before_exports(monkeypatch, edit):
    refresh = job_module.refresh_exports
    monkeypatch.setattr(job_module, "refresh_exports", lambda *arguments: (edit(), refresh(*arguments))[1])


def forget_templates():
    """As in a folder of the first release."""
    record = json.loads(PLAN.read_text())
    PLAN.write_text(json.dumps({key: record[key] for key in record.keys() - {"templates", "salts"}}))


def test_only_the_job_itself_imports_its_function(capsys):
    prompt = {"user": "{{ q }}", "function": "shaping:shout"}
    run([{"q": "one"}], prompt=prompt)
    del sys.modules["shaping"]

    with pytest.raises(JobError, match=r"prompt\.function.*job's `export` key"):
        cli._dispatch(EXPORT)
    cli._dispatch(["export", "out", "all.as=rows"])
    cli._dispatch(["show", "out"])

    assert list(omni_batch.read("out")) == lines("all") and "ONE~greedy" in capsys.readouterr().out
    assert "shaping" not in sys.modules
    run([{"q": "one"}], prompt=prompt, export=SFT)
    assert asked() == ["ONE"]


def test_a_template_file_is_read_from_the_plan(monkeypatch, capsys):
    before_exports(monkeypatch, lambda: Path("prompt.txt").write_text("Edited {{ q }}"))
    run(PICTURED, prompt={"user_file": "prompt.txt", "images": "image"}, export=SFT)
    assert asked() == ["Say one"]

    Path("prompt.txt").unlink()
    cli._dispatch(EXPORT)
    cli._dispatch(["show", "out"])
    assert asked() == ["Say one"] and capsys.readouterr().out.count("Say one") == 2


def test_a_template_file_edited_during_a_job_changes_no_answer(monkeypatch):
    make_plan = job_module.make_plan
    edit = Path("prompt.txt").write_text
    monkeypatch.setattr(job_module, "make_plan", lambda *given: (make_plan(*given), edit("Edited"))[0])

    run(PICTURED, prompt={"user_file": "prompt.txt", "images": "image"})

    assert [row["generation"] for row in omni_batch.read("out")] == ["Say one~greedy"]


def test_a_plan_without_the_text_leaves_the_file_to_the_job(monkeypatch, capsys):
    prompt = {"user_file": "prompt.txt", "images": "image"}
    run(PICTURED, prompt=prompt)
    forget_templates()

    with pytest.raises(JobError, match=r"prompt\.user_file.*job's `export` key"):
        cli._dispatch(EXPORT)
    cli._dispatch(["show", "out"])
    assert capsys.readouterr().out.count("Say one") == 1  # the answer

    run(PICTURED, prompt=prompt, export=SFT)
    assert asked() == ["Say one"]
    before_exports(monkeypatch, lambda: Path("prompt.txt").write_text("Edited {{ q }}"))
    with pytest.raises(JobError, match="not the one that was answered"):
        run(PICTURED, prompt=prompt, export={"other": SFT["sft"]})


@pytest.mark.parametrize("form", [{"user_file": "prompt.txt"}, {"user": "open-sesame {{ q }}"}])
def test_a_credential_in_a_template_is_not_stored(monkeypatch, form):
    monkeypatch.setenv("DOOR_TOKEN", "open-sesame")
    Path("prompt.txt").write_text("open-sesame {{ q }}")
    run(PICTURED, prompt=form | {"images": "image"}, export=SFT)
    with pytest.raises(JobError, match="job's `export` key"):
        cli._dispatch(EXPORT)
    assert asked() == ["open-sesame one"] and "open-sesame" not in PLAN.read_text()


def test_an_edited_function_is_noticed_where_no_hash_can_be_checked(monkeypatch):
    def edit():
        Path("shaping.py").write_text("def shout(row):\n    return {'q': 'other'}\n")
        del sys.modules["shaping"]

    prompt = {"user": "{{ q }}", "images": "image", "function": "shaping:shout"}
    run(PICTURED, prompt=prompt, export=SFT)
    assert asked() == ["ONE"]
    before_exports(monkeypatch, edit)
    with pytest.raises(JobError, match="not the one that was answered"):
        run(PICTURED, prompt=prompt, export={"other": SFT["sft"]})


@pytest.mark.parametrize("name", ["q", "generation", "sample"])
def test_a_column_is_not_mistaken_for_its_namesake(name):
    template = f"{{{{ {name} }}}} {{{{ input_{name} }}}}"
    run([{name: "a", f"input_{name}": "b"}], prompt={"user": template}, export=SFT)
    assert asked() == ["a b"]


def test_an_answer_does_not_stand_in_for_an_input_that_was_not_kept():
    output = {"path": "out", "keep": []}
    with pytest.raises(JobError, match=r"see output\.keep"):
        run([{"generation": "a"}], prompt={"user": "{{ generation }}"}, output=output, export=SFT)


def test_a_conversation_that_was_written_back_in_place_gives_its_prompt():
    data = [{"chat": [{"role": "user", "content": "one"}]}]
    run(data, prompt={"messages": "chat"}, output={"path": "out", "conversation": "chat"}, export=SFT)
    assert asked() == ["one"]


def test_a_later_split_neither_repeats_nor_drops_an_answer():
    split = {"column": "items", "by": "items"}
    stages = [
        {"name": "a", "prompt": {"user": "{{ q }}"}, "sampling": {"n": 2, "temperature": 1}},
        {"name": "b", "prompt": {"user": "{{ items }}"}, "split": split},
    ]
    ranked = {"stage": "a", "best": "a_generation[-1] | int"}
    export = {
        "sft": {"as": "messages", "stage": "a"},
        "best": {"as": "messages", **ranked},
        "dpo": {"as": "preference", **ranked},
    }
    data = [{"q": "one", "items": ["x", "y", "z"]}] * 2
    assert run(data, stages=stages, export=export)["exports"] == {"sft": 4, "best": 2, "dpo": 2}

    stages[0]["sampling"] = {}  # both rows now have the same answer
    assert run(data, stages=stages, export=export, output="same")["exports"]["sft"] == 2

    stages[0]["prompt"] = {"user": "{{ items | join }}"}
    with pytest.raises(JobError, match="a later stage splits 'items'"):
        run(data, stages=stages, export=export, output="refused")
    assert not Path("refused").exists()


def test_rejected_answers_are_no_conversations_unless_asked_for():
    export = SFT | {
        "some": {"as": "messages", "where": "q != 'three'"},
        "rejected": {"as": "messages", "where": "not accepted"},
        "all": {},
    }
    data = [{"q": q} for q in ("one", "two", "three")]
    retry = {"until": "q != 'two'", "attempts": 1}
    summary = run(data, prompt={"user": "{{ q }}"}, retry=retry, export=export)
    assert summary["exports"] == {"sft": 2, "some": 1, "rejected": 1, "all": 3}
    assert asked() == ["one", "three"]

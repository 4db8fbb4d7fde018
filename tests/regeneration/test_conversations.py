import json

import pyarrow as pa
import pytest

from omni_batch import JobError
from omni_batch.arrow.python import to_arrow, to_python
from omni_batch.config import Limits, PromptConfig
from omni_batch.pipeline.multi_turn import next_request
from omni_batch.prompts import PromptBuilder
from omni_batch.prompts.rewrite import with_answers


def chat(*texts, role="role", content="content", names=("user", "assistant")):
    return [{role: names[place % 2], content: text} for place, text in enumerate(texts)]


def sharegpt(*texts):
    return chat(*texts, role="from", content="value", names=("human", "gpt"))


def pairs(*texts):
    return [
        {"user": user, "assistant": answer}
        for user, answer in zip(texts[::2], (*texts[1::2], None), strict=False)
    ]


LAYOUTS = {
    "openai": chat,
    "sharegpt": sharegpt,
    "pairs": pairs,
    "parts": lambda *texts: chat(*([{"type": "text", "text": text}] for text in texts)),
    "json": lambda *texts: json.dumps(chat(*texts)),
    "json turns": lambda *texts: list(map(json.dumps, chat(*texts))),
    "columns": lambda *texts: {key: [turn[key] for turn in sharegpt(*texts)] for key in ("from", "value")},
    "body": lambda *texts: {"messages": chat(*texts), "temperature": 0},
}


@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
def test_answers_go_back_in_the_same_layout(layout):
    assert with_answers(layout("a", "old", "b", "old"), ["B"]) == layout("a", "old", "b", "B")
    assert with_answers(layout("a", "old", "b", "old"), ["A", "B"]) == layout("a", "A", "b", "B")
    assert with_answers(layout("a", "old", "b"), ["A", "B"]) == layout("a", "A", "b", "B")
    assert with_answers(layout("a"), ["A"]) == layout("a", "A")


def test_greetings_and_earlier_tool_calls_stay_and_stale_fields_go():
    call = {"role": "assistant", "tool_calls": [{"function": {"name": "f"}}]}
    opening = [{"role": "assistant", "content": "Hello"}, *chat("a"), call, {"role": "tool", "content": "1"}]
    old = [
        *opening,
        {"role": "assistant", "content": "old", "reasoning": "hm", "weight": 1},
        *chat("b"),
        call,
    ]
    assert with_answers(old, ["A", "B"]) == [
        *opening,
        {"role": "assistant", "content": "A", "reasoning": None, "weight": 1},
        *chat("b"),
        {"role": "assistant", "content": "B", "tool_calls": None},
    ]


def test_json_inside_a_struct_survives():
    kind = pa.list_(pa.struct({"role": pa.string(), "content": pa.json_()}))
    cells = [chat("a", [{"type": "text", "text": "b"}]), None]
    array, misfits = to_arrow([*cells, 3], kind)
    assert (array.type, to_python(array), list(misfits)) == (kind, [*cells, None], [2])


def test_a_turn_sees_only_the_media_before_it():
    table = pa.table({"chat": [chat("<image>a", "old", "<image>b")], "images": [["1.png", "2.png"]]})
    config = PromptConfig(messages="chat", images="images", regenerate="all")
    (prompt,) = PromptBuilder(config, table.schema, Limits()).build(table)
    first = next_request(prompt)
    assert (len(first.messages), [media.location for media in first.media]) == (1, ["1.png"])
    assert len(prompt.media) == 2


def test_the_last_answer_replaces_the_column_in_place(run_rows, job):
    job |= {"prompt": {"messages": "chat"}, "run": {"max_error_rate": 1}}
    table = pa.table({"chat": [sharegpt("a", "old", "b", "old"), None]})
    good, bad = run_rows(job, table, output={"conversation": "chat"})
    assert good["chat"] == sharegpt("a", "old", "b", good["generation"])
    assert bad["chat"] is None
    assert run_rows.summary.dataset().schema.field("chat").type == table["chat"].type


def test_each_turn_sees_the_new_answers_before_it(run_rows, job, tmp_path):
    job |= {"prompt": {"messages": "chat", "regenerate": "all"}, "run": {"max_error_rate": 1}}
    output = {"conversation": "new", "include": ["rendered_prompt"]}
    data = [{"chat": chat(*texts)} for texts in ("a1b2c3", "d", ("e", "1", "x" * 600, "2"))]
    long, short, failed = run_rows(job, data, output={**output, "path": tmp_path / "old"})

    first, second, third = long["answers"]
    assert long["new"] == chat("a", first, "b", second, "c", third)
    assert (long["chat"], long["generation"], long["num_output_tokens"]) == (data[0]["chat"], third, 24)
    assert long["rendered_prompt"].endswith(
        f"assistant: {first}\nuser: b\nassistant: {second}\nuser: c\nassistant:"
    )
    assert short["new"] == chat("d", short["generation"])
    assert failed["error"]
    assert failed["new"] is failed["answers"] is None
    one_by_one = run_rows(
        job, [{"chat": long["new"][:stop]} for stop in (1, 3)], prompt={"regenerate": "last"}
    )
    assert [row["generation"] for row in one_by_one] == [first, second]

    (again,) = run_rows(job, [{"chat": chat(*"a7b8c9")}], output=output, run={"reuse": str(tmp_path / "old")})
    assert (again["new"], run_rows.summary["rows_reused"]) == (long["new"], 1)


def test_a_later_stage_carries_the_conversation_on(run_rows, job):
    stages = [
        {"name": "new", "prompt": {"messages": "chat"}},
        {"name": "judge", "prompt": {"user": "{{ new_generation }}"}},
    ]
    (row,) = run_rows(
        {**job, "prompt": None, "stages": stages},
        [{"chat": pairs("a", "old")}],
        output={"conversation": "chat"},
    )
    assert row["chat"] == pairs("a", row["new_generation"])


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"output": {"conversation": "new"}}, "needs answers generated for prompt.messages"),
        ({"prompt": {"regenerate": "all"}}, "use it with messages"),
        (
            {"prompt": {"user": None, "messages": "chat", "regenerate": "all"}, "sampling": {"n": 2}},
            "one sample",
        ),
        ({"prompt": {"user": None, "messages": "chat"}, "output": {"conversation": "new"}}, "no `assistant`"),
    ],
)
def test_wrong_jobs(run_rows, job, overrides, message):
    with pytest.raises(JobError, match=message):
        run_rows(job, [{"q": "a", "chat": [{"user": "a"}]}], **overrides)

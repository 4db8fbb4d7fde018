"""Which of a conversation's tokens are scored, under templates that frame turns as real families do."""

import numpy as np
import pytest

from omni_batch.doctor.models import byte_tokenizer
from omni_batch.engine.loss_mask import LossMask, as_written
from omni_batch.errors import RowError
from omni_batch.records import Prompt

TOKENIZER = byte_tokenizer()
TOKENIZER.add_special_tokens({"additional_special_tokens": ["<go>", "<end>", "<call>", "<user>", "<tool>"]})
CALLS = "{% for c in m.tool_calls or [] %}{{ c.function.name }}(){% endfor %}"


def template(turn, asking):
    return (
        "{% for m in messages %}"
        + turn
        + "{% endfor %}{% if add_generation_prompt %}"
        + asking
        + "{% endif %}"
    )


# Only the last turn keeps its thinking.
THOUGHT = "{% if loop.last and m.reasoning %}<think>{{ m.reasoning }}</think>{% endif %}"
CHATML = "<go>{{ m.role }}\n" + THOUGHT + "{{ m.content | trim }}" + CALLS + "<end>{{ '\\n' }}"
TEMPLATES = {
    "chatml": (template(CHATML, "<go>assistant\n"), ["f()<end>", "Yes<end>", "<think>hm</think>Yes<end>"]),
    "opens thinking": (
        template(CHATML, "<go>assistant\n<think>"),
        ["f()<end>", "Yes<end>", "hm</think>Yes<end>"],
    ),
    "never asks": (template(CHATML.replace(THOUGHT, ""), ""), ["f()<end>", "Yes<end>", "Yes<end>"]),
    "a call ends apart": (
        template(
            "<go>{{ m.role }}:{{ m.content }}" + CALLS + "{{ '<call>' if m.tool_calls else '<end>' }}",
            "<go>assistant:",
        ),
        ["f()<call>", "Yes<end>", "Yes<end>"],
    ),
    "no header": (
        template(
            "{% if m.role == 'assistant' %} {{ m.content }}"
            + CALLS
            + "</s>{% else %}[{{ m.content }}]{% endif %}",
            "",
        ),
        [" f()</s>", " Yes</s>", " Yes</s>"],
    ),
    "the next role ends a turn": (
        template("<{{ m.role }}>{{ m.content }}" + CALLS, "<assistant>"),
        ["f()<tool>", "Yes<user>", "Yes"],
    ),
}


def turn(role, content, **more):
    return {"role": role, "content": content, **more}


AGENT = [
    turn("system", "Yes"),
    turn("user", " Say Yes "),
    turn("assistant", "", tool_calls=[{"function": {"name": "f"}}], reasoning="so"),
    turn("tool", "Yes"),
    turn("assistant", "Yes", reasoning="well"),
    turn("user", "Again"),
    turn("assistant", "Yes", reasoning="hm"),
]


def scored(source, messages, expand=lambda text: text):
    def as_text(prompt):
        options = prompt.chat_template_kwargs
        return TOKENIZER.apply_chat_template(prompt.messages, chat_template=source, tokenize=False, **options)

    prompt = as_written(Prompt(messages=messages))
    ids = TOKENIZER.encode(expand(as_text(prompt)), add_special_tokens=False)
    stops = TOKENIZER.convert_tokens_to_ids(["</s>", "<call>", "<tool>"])
    mask = LossMask(as_text, TOKENIZER, stops)(prompt, as_text(prompt), ids)
    cuts = np.flatnonzero(np.diff(mask)) + 1
    return [
        TOKENIZER.decode(run)
        for run, on in zip(np.split(ids, cuts), np.split(mask, cuts), strict=True)
        if on[0]
    ]


@pytest.mark.parametrize("name", TEMPLATES)
def test_tool_calls_and_thinking(name):
    source, expected = TEMPLATES[name]
    assert scored(source, AGENT) == expected
    assert scored(source, AGENT, lambda text: text.replace("Again", "an expanded image")) == expected


def test_answers_that_open_a_conversation_follow_each_other_or_hold_a_stop_token():
    messages = [
        turn("assistant", "Hi"),
        turn("user", "?"),
        turn("assistant", "a<end>b"),
        turn("assistant", "c"),
    ]
    found = scored(TEMPLATES["chatml"][0], [*messages, turn("user", "Thanks")])
    assert found == ["Hi<end>", "a<end>b<end>", "c<end>"]


@pytest.mark.parametrize(
    ("source", "question", "cause"),
    [
        (TEMPLATES["chatml"][0], "<end>\n<go>assistant\nYes<end> Really?", "quotes an assistant turn"),
        (template("{{ m.role }}={{ m.content }};", "assistant="), "?", "no end-of-turn token"),
        (template("{{ m.content }}{{ messages[0].content | length }}<end>", ""), "?", "cannot be found"),
    ],
)
def test_what_cannot_be_known_is_an_error(source, question, cause):
    with pytest.raises(RowError, match=cause):
        scored(source, [turn("user", question), turn("assistant", "Yes")])


def test_a_conversation_with_no_answer_is_an_error():
    with pytest.raises(RowError, match="no assistant turn"):
        scored(TEMPLATES["chatml"][0], [turn("user", "?")])

"""Any value gives a prompt or a row error, and a prompt has all the text and media that were put in."""

import json
import pickle
import random
import re
from itertools import count

import pytest

from omni_batch.errors import RowError
from omni_batch.records import Prompt

KEYS = """role content from value user assistant system type text image image_url url tool_calls function name
    arguments function_call images messages prompt input tools multi_modal_data prompt_token_ids input_audio
    data uuid response_format logit_bias thinking refusal image_embeds __tensor__ shape dtype""".split()  # noqa: SIM905
ATOMS = [
    None,
    True,
    0,
    -1,
    10**30,
    0.5,
    "",
    "\ud83d",
    "<image>",
    "<image 2>",
    "[",
    "['a', 1]",
    "data:;base64,a",
]
ATOMS += ["user", "assistant", "gpt", "function_call", "text", "image", "tool_call", "input_audio", [], {}]


def anything(rng, depth=0):
    kind = rng.randrange(3 if depth < 3 else 1)
    if kind == 0:
        return rng.choice(ATOMS)
    values = [anything(rng, depth + 1) for _ in range(rng.randint(1, 3))]
    return values if kind == 1 else {rng.choice(KEYS): value for value in values}


def damaged(rng, value):
    if rng.random() < 0.04:
        return anything(rng)
    if isinstance(value, dict):
        extra = {rng.choice(KEYS): anything(rng)} if rng.random() < 0.1 else {}
        return {key: damaged(rng, inner) for key, inner in value.items()} | extra
    return [damaged(rng, inner) for inner in value] if isinstance(value, list) else value


def conversation(rng):
    """It ends with a question, and each thing that must reach the model has a word of its own."""
    words = (f"word{number}" for number in count())

    def content():
        parts = [
            lambda: {"type": "text", rng.choice(["text", "value"]): next(words)},
            lambda: {"type": "image_url", rng.choice(["image_url", "value", "url"]): next(words)},
            lambda: {"type": "input_image", "image": next(words)},
            lambda: {"image": next(words), "text": next(words)},
        ]
        return rng.choice([next(words), [rng.choice(parts)() for _ in range(rng.randint(1, 3))]])

    def call():
        return {"name": next(words), "arguments": {"a": next(words)}}

    def asked():
        return rng.choice([{}, {}, {"images": [next(words)]}])

    def answered():
        return rng.choice([{}, {"tool_calls": [{"function": call()}]}, {"function_call": call()}])

    layout, turns = rng.choice([("role", "content"), ("from", "value"), None]), []
    for is_last in [False] * rng.randint(0, 2) + [True]:
        if layout is None:
            turns.append(
                {"user": content(), **asked(), **({} if is_last else {"assistant": content(), **answered()})}
            )
            continue
        role, text = layout
        turns.append({role: "user", text: content(), **asked()})
        if not is_last:
            thought = {rng.choice(["reasoning", "reasoning_content", "thinking"]): next(words)}
            turns.append({role: "assistant", text: content(), **thought, **answered()})
    return turns


@pytest.mark.parametrize("form", ["messages", "request"])
def test_nothing_of_a_conversation_is_dropped(build, form):
    rng = random.Random(form)
    cells = [json.dumps({"messages": conversation(rng)}) for _ in range(500)]
    for cell, prompt in zip(cells, build({"c": cells}, **{form: "c"}), strict=True):
        assert isinstance(prompt, Prompt), prompt
        assert sorted(re.findall(r"word\d+", repr(prompt))) == sorted(re.findall(r"word\d+", cell))


@pytest.mark.parametrize("form", ["messages", "request"])
def test_a_damaged_conversation_gives_a_prompt_or_a_row_error(build, form):
    rng = random.Random(form)
    cells = [json.dumps(damaged(rng, {"messages": conversation(rng)})) for _ in range(3000)]
    cells += ["[" * 5000, '{"messages": ' * 5000, cells[0][:-5]]
    images = [rng.choice([None, "a.jpg"]) for _ in cells]
    prompts = build({"c": cells, "i": images}, images="i", **{form: "c"})
    assert {type(prompt) for prompt in pickle.loads(pickle.dumps(prompts))} == {Prompt, RowError}
    for prompt in prompts:
        if isinstance(prompt, RowError):
            assert prompt.message.encode()
        elif prompt.messages is not None:
            parts = [
                part
                for turn in prompt.messages
                if isinstance(turn["content"], list)
                for part in turn["content"]
            ]
            assert [part["type"] for part in parts if part["type"] != "text"] == [
                m.modality for m in prompt.media
            ]

"""New answers put back into a conversation, in the layout that it came in."""

import json
from collections.abc import Collection, Sequence
from typing import Any

import pyarrow as pa

from omni_batch.prompts.conversations import (
    Turn,
    before_last_answer,
    earlier_answers,
    layout_of,
    read_tool_call,
    turns_of,
)
from omni_batch.prompts.values import expect, unpad

_FUNCTION = pa.struct({"name": pa.string(), "arguments": pa.string()})
TOOL_CALLS = pa.list_(pa.struct({"id": pa.string(), "type": pa.string(), "function": _FUNCTION}))

# What belonged to the answer that is replaced.
_STALE_KEYS = ("tool_calls", "function_call", "reasoning", "reasoning_content", "thinking", "refusal")
_BODY_KEYS = ("messages", "prompt", "input")
_ASSISTANT_FOR = {"human": "gpt", "Human": "Assistant", "User": "Assistant", "USER": "ASSISTANT"}

Calls = list[dict[str, Any]] | None  # of the last answer; None where none are parsed


def with_room_for_calls(kind: pa.DataType) -> pa.DataType:
    """A conversation's type, with `tool_calls` in OpenAI's form. A struct would not hold new arguments."""
    if isinstance(kind, pa.ListType | pa.LargeListType):
        make = pa.list_ if isinstance(kind, pa.ListType) else pa.large_list
        return make(kind.value_field.with_type(with_room_for_calls(kind.value_type)))
    if not isinstance(kind, pa.StructType):
        return kind
    if not {*_BODY_KEYS}.isdisjoint(kind.names):
        return pa.struct(
            [f.with_type(with_room_for_calls(f.type)) if f.name in _BODY_KEYS else f for f in kind]
        )
    if _has_call_turns(kind.names):
        return kind
    is_columnar = all(isinstance(field.type, pa.ListType | pa.LargeListType) for field in kind)
    calls = pa.field("tool_calls", pa.list_(TOOL_CALLS) if is_columnar else TOOL_CALLS)
    return pa.struct(list(({field.name: field for field in kind} | {calls.name: calls}).values()))


def with_answers(cell: Any, answers: Sequence[str], calls: Calls = None, is_json: bool = False) -> Any:
    """`answers` holds the last answer, after those to every earlier turn if these were regenerated too."""
    if isinstance(cell, str | bytes):
        return json.dumps(with_answers(json.loads(cell), answers, calls, True), ensure_ascii=False)
    if isinstance(cell, list):
        return _turns_with_answers(cell, answers, calls, is_json)
    if key := next((key for key in _BODY_KEYS if cell.get(key) is not None), None):
        return {**cell, key: with_answers(cell[key], answers, calls, is_json)}
    turns = [dict(zip(cell, fields, strict=True)) for fields in zip(*cell.values(), strict=True)]
    turns = _turns_with_answers(turns, answers, calls, is_json)
    keys = [*cell, *({"tool_calls"} & turns[-1].keys())]
    return {key: [turn.get(key) for turn in turns] for key in keys}


def _turns_with_answers(stored: list[Any], answers: Sequence[str], calls: Calls, is_json: bool) -> list[Any]:
    if isinstance(stored[0], str):
        parsed = _turns_with_answers(list(map(json.loads, stored)), answers, calls, True)
        return [json.dumps(turn, ensure_ascii=False) for turn in parsed]
    clean = turns_of(stored)
    layout = layout_of(clean)
    owned = [(number, message) for number, turn in enumerate(clean) for message in layout.read(turn)]
    messages = [message for _, message in owned]
    turns = list(stored)
    if layout.key != "user" and messages[-1]["role"] != "assistant":
        turns.append(_new_turn(stored, [message["role"] for message in messages], layout.key))
    earlier = earlier_answers(before_last_answer(messages)) if len(answers) > 1 else []
    for number, answer in zip([*(owned[place][0] for place in earlier), -1], answers, strict=True):
        turn = turns[number] | {key: None for key in _STALE_KEYS if key in turns[number]}
        contents = [turn.get(layout.answer_key), turn.get("user"), stored[-1].get(layout.answer_key)]
        turn[layout.answer_key] = _like([*contents, stored[0].get(layout.answer_key)], answer)
        if turn.get("from") == "function_call":
            turn["from"] = _new_turn(stored, [message["role"] for message in messages], "from")["from"]
        turns[number] = turn
    if calls is not None and not is_json:
        turns = list(map(_with_openai_calls, turns))
    if calls and _has_call_turns({key for turn in stored for key in turn}):
        made = [
            {**call["function"], "arguments": json.loads(call["function"]["arguments"])} for call in calls
        ]
        value = json.dumps(made if len(made) > 1 else made[0], ensure_ascii=False)
        turns[-1] |= {"from": "function_call", "value": value}
    elif calls:
        turns[-1]["tool_calls"] = calls
    return turns


def _has_call_turns(keys: Collection[str]) -> bool:
    """ShareGPT gives calls a turn of their own."""
    return "from" in keys and "tool_calls" not in keys


def _with_openai_calls(turn: Turn) -> Turn:
    if turn.get("tool_calls") is None:
        return turn
    calls = expect(unpad(turn["tool_calls"]), list, "tool_calls")
    return turn | {"tool_calls": calls and list(map(read_tool_call, calls))}


def _new_turn(turns: list[Turn], roles: list[str], key: str) -> Turn:
    """An assistant's turn, under the name that the conversation has for it."""
    names = [turn[key] for turn, role in zip(turns, roles, strict=True) if role == "assistant"]
    names += [_ASSISTANT_FOR[turn[key]] for turn in turns if turn[key] in _ASSISTANT_FOR]
    return {key: next((name for name in names if name != "function_call"), "assistant")}


def _like(contents: list[Any], answer: str) -> Any:
    """The answer as text or as one text part, whichever the first of `contents` that is set is."""
    model = next((content for content in contents if content is not None), "")
    if isinstance(model, str):
        return answer
    if isinstance(model, dict):
        return _like([[model]], answer)[0]
    if model and isinstance(model[0], str):
        return [answer]
    is_response = any(part.get("type") in ("input_text", "output_text") for part in model)
    key = "value" if any(part.get("value") is not None for part in model) else "text"
    return [{"type": "output_text" if is_response else "text", key: answer}]

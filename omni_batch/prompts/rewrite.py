"""New answers put back into a conversation, in the layout that it came in."""

import json
from collections.abc import Sequence
from typing import Any

from omni_batch.prompts.conversations import Turn, before_last_answer, earlier_answers, layout_of, turns_of

# What belonged to the answer that is replaced.
_STALE_KEYS = ("tool_calls", "function_call", "reasoning", "reasoning_content", "thinking", "refusal")
_BODY_KEYS = ("messages", "prompt", "input")
_ASSISTANT_FOR = {"human": "gpt", "Human": "Assistant", "User": "Assistant", "USER": "ASSISTANT"}


def with_answers(cell: Any, answers: Sequence[str]) -> Any:
    """`answers` holds the last answer, after those to every earlier turn if these were regenerated too."""
    if isinstance(cell, str | bytes):
        return json.dumps(with_answers(json.loads(cell), answers), ensure_ascii=False)
    if isinstance(cell, list):
        return _turns_with_answers(cell, answers)
    if key := next((key for key in _BODY_KEYS if cell.get(key) is not None), None):
        return {**cell, key: with_answers(cell[key], answers)}
    turns = [dict(zip(cell, fields, strict=True)) for fields in zip(*cell.values(), strict=True)]
    turns = _turns_with_answers(turns, answers)
    return {key: [turn.get(key) for turn in turns] for key in cell}


def _turns_with_answers(stored: list[Any], answers: Sequence[str]) -> list[Any]:
    if isinstance(stored[0], str):
        parsed = _turns_with_answers(list(map(json.loads, stored)), answers)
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
    return turns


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

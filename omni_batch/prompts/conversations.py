"""The layouts that conversations come in, each read into OpenAI-style messages.

A message's content is text, or a list of parts: text, `Media`, or a `Slot` for an item of a media column.
"""

import json
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from omni_batch.errors import RowError
from omni_batch.media import cells
from omni_batch.prompts.parts import read_content
from omni_batch.prompts.placement import ContentPart, Message
from omni_batch.prompts.values import expect, parse_json, without_nulls
from omni_batch.records import Modality

Turn = dict[str, Any]

_ROLES = {
    "system": "system",
    "developer": "developer",
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "model", "bard", "bing"), "assistant"),
    **dict.fromkeys(("tool", "function", "observation", "function_response", "ipython"), "tool"),
}
# Other keys, such as a turn's training weight, mean nothing to a chat template.
_MESSAGE_KEYS = {"name": str, "tool_call_id": str, "reasoning": str, "reasoning_content": str}
# Media beside a turn's content, as Ollama's messages have them.
_MEDIA_KEYS: dict[str, Modality] = {
    **dict.fromkeys(("image", "images", "image_url"), "image"),
    **dict.fromkeys(("audio", "audios"), "audio"),
    **dict.fromkeys(("video", "videos"), "video"),
}
_TOOL_KEYS = ("tools", "functions")
_PAIR_ROLES = ("system", "user", "assistant")


@dataclass(frozen=True, slots=True)
class Layout:
    name: str
    key: str  # the one that marks a turn as being in this layout
    answer_key: str
    read: Callable[[Turn], list[Message]]


def read_conversation(value: Any) -> list[Message]:
    """Every turn, the last answer included."""
    turns = turns_of(value)
    layout = layout_of(turns)
    for turn in turns[:-1] if layout.key == "user" else ():
        if "assistant" not in turn and (others := sorted(turn.keys() - {*_PAIR_ROLES, *_MEDIA_KEYS})):
            raise RowError("read", f"a turn has `user` and {others}; its answer should be in `assistant`.")
    return [message for turn in turns for message in layout.read(turn)]


def before_last_answer(messages: list[Message]) -> list[Message]:
    asked = messages[:-1] if messages[-1]["role"] == "assistant" else messages
    if not asked:
        raise RowError("read", "the conversation has nothing before its answer.")
    return asked


def earlier_answers(messages: list[Message]) -> list[int]:
    """The places of the answers that can be regenerated. A tool's result needs its call, so calls stay."""
    asked = next(
        (place for place, message in enumerate(messages) if message["role"] == "user"), len(messages)
    )
    return [
        place
        for place, message in enumerate(messages)
        if place > asked
        and message["role"] == "assistant"
        and "tool_calls" not in message
        and isinstance(message["content"], str)
    ]


def turns_of(value: Any) -> list[Turn]:
    value = parse_json(value, "the conversation")
    if isinstance(value, dict) and all(isinstance(column, list) for column in value.values()):
        # `datasets` stores a Sequence of dicts as a dict of lists.
        value = [dict(zip(value, fields, strict=True)) for fields in zip(*value.values(), strict=True)]
    if not expect(value, list, "the conversation"):
        raise RowError("read", "the conversation is null or empty.")
    return [without_nulls(expect(turn, dict, "a turn") or {}) for turn in value]


def layout_of(turns: list[Turn]) -> Layout:
    for layout in LAYOUTS:
        if all(layout.key in turn for turn in turns):
            return layout
    found = sorted({key for turn in turns for key in turn})
    known = ", ".join(layout.name for layout in LAYOUTS)
    raise RowError("read", f"the turns have the keys {found}; expected in every turn one of: {known}.")


def _read_openai(turn: Turn) -> list[Message]:
    role = _ROLES.get(str(turn["role"]).lower())
    if role is None:
        raise RowError("read", f"unknown role {turn['role']!r}; expected one of {', '.join(_ROLES)}.")
    if "content" not in turn and role != "assistant":
        raise RowError("read", f"a {role} turn has no content.")
    if len(turn) == 2 and isinstance(turn.get("content"), str):
        return [{"role": role, "content": turn["content"]}]
    turn = _with_parts_as_keys(turn)
    if tools := [key for key in _TOOL_KEYS if turn.get(key)]:
        raise RowError(
            "read", f"a turn holds {tools[0]!r}; give them in prompt.tools or prompt.per_row.tools."
        )
    content = turn.get("content", "") or turn.get("refusal", turn.get("content", ""))
    message: Message = {"role": role, "content": _after_media(turn, read_content(content))}
    if "thinking" in turn and turn.keys().isdisjoint(("reasoning", "reasoning_content")):
        message["reasoning_content"] = expect(turn["thinking"], str, "thinking")
    message |= {key: expect(turn[key], kind, key) for key, kind in _MESSAGE_KEYS.items() if key in turn}
    calls = expect(turn.get("tool_calls"), list, "tool_calls")
    if calls := calls or ([turn["function_call"]] if turn.get("function_call") else []):
        message["tool_calls"] = [read_tool_call(call) for call in calls]
    return [message]


def _with_parts_as_keys(turn: Turn) -> Turn:
    """LLaMA-Factory writes a turn's reasoning and tool calls among its content parts."""
    if not isinstance(turn.get("content"), list):
        return turn
    turn, parts = {**turn, "content": []}, turn["content"]
    for part in parts:
        match part:
            case {"type": "reasoning", "value": str(text)}:
                turn["reasoning_content"] = turn.get("reasoning_content", "") + text
            case {"type": "tool_call", "value": call}:
                turn["tool_calls"] = [*(expect(turn.get("tool_calls"), list, "tool_calls") or ()), call]
            case _:
                turn["content"].append(part)
    return turn


def _after_media(turn: Turn, content: str | list[ContentPart]) -> str | list[ContentPart]:
    media = [
        item
        for key, modality in _MEDIA_KEYS.items()
        if key in turn
        for item in cells.media_in(turn[key], modality)
        if item
    ]
    return [*media, *([content] if isinstance(content, str) else content)] if media else content


def _read_sharegpt(turn: Turn) -> list[Message]:
    rest = {key: value for key, value in turn.items() if key not in ("from", "value")}
    if turn["from"] == "function_call":
        calls = parse_json(turn.get("value"), "a function call")
        calls = calls if isinstance(calls, list) else [calls]
        return _read_openai({**rest, "role": "assistant", "tool_calls": calls})
    return _read_openai(rest | without_nulls({"role": turn["from"], "content": turn.get("value")}))


def _read_pair(turn: Turn) -> list[Message]:
    """Media and tools go with the question, and tool calls with the answer."""
    asked = {key: turn[key] for key in (*_MEDIA_KEYS, *_TOOL_KEYS) if key in turn}
    answered: Turn = {key: turn[key] for key in ("tool_calls", "function_call") if key in turn}
    extras: dict[str, Turn] = {"system": {}, "user": asked, "assistant": answered}
    return [
        message
        for role in _PAIR_ROLES
        if role in turn
        for message in _read_openai({"role": role, "content": turn[role], **extras[role]})
    ]


LAYOUTS = (
    Layout("role/content", "role", "content", _read_openai),
    Layout("from/value", "from", "value", _read_sharegpt),
    Layout("user/assistant", "user", "assistant", _read_pair),
)


def read_tool_call(call: Any) -> dict[str, Any]:
    """With its arguments as JSON text, as in OpenAI's API; vLLM parses them for the template."""
    call = without_nulls(expect(call, dict, "a tool call"))
    function = expect(call.get("function", call), dict, "a tool call's function")
    arguments = function.get("arguments") or {}
    if not isinstance(arguments, str):
        arguments = json.dumps(arguments, ensure_ascii=False)
    identity = {"id": call["id"]} if "id" in call else {}
    return {**identity, "type": "function", "function": {"name": function["name"], "arguments": arguments}}

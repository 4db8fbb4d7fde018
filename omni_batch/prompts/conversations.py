"""The layouts that conversations come in, each read into OpenAI-style messages.

A message's content is text, or a list of parts: text, `Media`, or a `Slot` for an item of a media column.
"""

import json
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from omni_batch.errors import RowError
from omni_batch.media import cells
from omni_batch.prompts.placement import Message, Part, Slot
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
_TEXT_PARTS = ("text", "input_text", "output_text", "refusal")
_MEDIA_PARTS: dict[str, Modality] = {
    "image": "image",
    "image_url": "image",
    "input_image": "image",
    "image_pil": "image",
    "image_embeds": "image",
    "audio": "audio",
    "audio_url": "audio",
    "input_audio": "audio",
    "audio_embeds": "audio",
    "video": "video",
    "video_url": "video",
    "video_embeds": "video",
}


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
    message: Message = {"role": role, "content": _content(turn.get("content", ""))}
    if len(turn) > 2 or "content" not in turn:
        message |= {key: expect(turn[key], kind, key) for key, kind in _MESSAGE_KEYS.items() if key in turn}
        if calls := expect(turn.get("tool_calls"), list, "tool_calls"):
            message["tool_calls"] = [_tool_call(call) for call in calls]
    return [message]


def _read_sharegpt(turn: Turn) -> list[Message]:
    if turn["from"] == "function_call":
        calls = parse_json(turn.get("value"), "a function call")
        return _read_openai(
            {"role": "assistant", "tool_calls": calls if isinstance(calls, list) else [calls]}
        )
    return _read_openai(without_nulls({"role": turn["from"], "content": turn.get("value")}))


def _read_pair(turn: Turn) -> list[Message]:
    roles = [role for role in ("system", "user", "assistant") if role in turn]
    return [{"role": role, "content": _content(turn[role])} for role in roles]


LAYOUTS = (
    Layout("role/content", "role", "content", _read_openai),
    Layout("from/value", "from", "value", _read_sharegpt),
    Layout("user/assistant", "user", "assistant", _read_pair),
)


def _tool_call(call: Any) -> dict[str, Any]:
    """With its arguments as JSON text, as in OpenAI's API; vLLM parses them for the template."""
    call = without_nulls(expect(call, dict, "a tool call"))
    function = expect(call.get("function", call), dict, "a tool call's function")
    arguments = function.get("arguments") or {}
    if not isinstance(arguments, str):
        arguments = json.dumps(arguments, ensure_ascii=False)
    identity = {"id": call["id"]} if "id" in call else {}
    return {**identity, "type": "function", "function": {"name": function["name"], "arguments": arguments}}


def _content(content: Any) -> str | list[Part]:
    if isinstance(content, str):
        return content
    if not isinstance(content, list | dict):
        raise RowError("read", f"a turn's content should be text or parts; found {type(content).__name__}.")
    parts = [_part(part) for part in (content if isinstance(content, list) else [content])]
    texts = [part for part in parts if isinstance(part, str)]
    return "\n".join(texts) if len(texts) == len(parts) else parts  # as vLLM joins them


def _part(part: Any) -> Part:
    if isinstance(part, str):
        return part
    part = without_nulls(expect(part, dict, "a content part") or {})
    kind = part.get("type") or next((key for key in (*_MEDIA_PARTS, "text") if key in part), None)
    if kind in _TEXT_PARTS:
        text = part.get("text", part.get("refusal"))
        if not isinstance(text, str):
            raise RowError("read", "a text part has no text.")
        return text
    if kind not in _MEDIA_PARTS:
        known = ", ".join((*_TEXT_PARTS, *_MEDIA_PARTS))
        raise RowError("read", f"a content part has the type {kind!r}; expected one of {known}.")
    modality = _MEDIA_PARTS[kind]
    value = next(
        (part[key] for key in (kind, f"{modality}_url", "url", "path", "bytes") if key in part), None
    )
    if kind == "input_audio" and isinstance(value, dict):
        value = f"data:;base64,{value['data']}"
    if kind.endswith("_embeds"):
        if isinstance(value, str):
            raise RowError("read", f"{kind} in base64 is a pickle, which is never loaded; give an array.")
        (media,) = cells.embeddings_in(value, modality)
    else:
        media = cells.one_item(value, modality)
    return Slot(modality) if media is None else replace(media, uuid=expect(part.get("uuid"), str, "uuid"))

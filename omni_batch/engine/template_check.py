"""Noticing a chat template that leaves a turn, a tool or a tool call out of the prompt."""

from collections.abc import Callable, Hashable
from dataclasses import replace
from typing import Any

from omni_batch.errors import RowError
from omni_batch.records import Prompt

MAX_SHAPES = 4096


class TemplateCheck:
    """Templates trim and escape text, so a row's own words cannot be looked for in its prompt.

    Instead, each new shape of conversation is rendered once with a marker in place of each text and name.
    """

    def __init__(self, as_text: Callable[[Prompt], str], template_name: str) -> None:
        self._as_text, self._template_name = as_text, template_name
        self._dropped: dict[Hashable, str | None] = {}

    def __call__(self, prompt: Prompt) -> None:
        shape = _shape(prompt)
        if shape not in self._dropped:
            if len(self._dropped) >= MAX_SHAPES:
                self._dropped.clear()
            self._dropped[shape] = self._first_dropped(prompt)
        if dropped := self._dropped[shape]:
            raise RowError(
                "render",
                f"{self._template_name} leaves {dropped} out of the prompt. "
                "Give a prompt.chat_template that writes it, or take it out of the row.",
            )

    def _first_dropped(self, prompt: Prompt) -> str | None:
        meanings: dict[str, str] = {}

        def mark(meaning: str) -> str:
            meanings[marker := f"zq{len(meanings)}qz"] = meaning
            return marker

        messages = [_marked_turn(turn, number, mark) for number, turn in enumerate(prompt.messages or (), 1)]
        tools = prompt.tools and [_renamed(tool, mark("the tools")) for tool in prompt.tools]
        try:
            text = self._as_text(replace(prompt, messages=messages, tools=tools)).lower()
        except Exception:  # the template needs the real text, or will refuse the real row too
            return None
        return next((meaning for marker, meaning in meanings.items() if marker not in text), None)


def _shape(prompt: Prompt) -> Hashable:
    turns = tuple(
        (
            turn["role"],
            len(turn.get("tool_calls") or ()),
            tuple((part["type"], bool(part.get("text"))) for part in content)
            if isinstance(content := turn.get("content"), list)
            else bool(content),
        )
        for turn in prompt.messages or ()
    )
    return turns, len(prompt.tools or ()), repr(prompt.chat_template_kwargs)


def _marked_turn(turn: dict[str, Any], number: int, mark: Callable[[str], str]) -> dict[str, Any]:
    name, content = f"turn {number} ({turn['role']})", turn.get("content")
    if calls := turn.get("tool_calls"):
        # Text beside a call is reasoning to many models, whose templates drop it as they drop past reasoning.
        return turn | {"tool_calls": [_renamed(call, mark(f"a tool call of {name}")) for call in calls]}
    if isinstance(content, list):
        parts = [part | {"text": mark(f"text of {name}")} if part.get("text") else part for part in content]
        return turn | {"content": parts}
    return turn | {"content": mark(name)} if content else turn


def _renamed(tool: dict[str, Any], name: str) -> dict[str, Any]:
    if isinstance(tool.get("function"), dict):
        return tool | {"function": tool["function"] | {"name": name}}
    return tool | {"name": name}

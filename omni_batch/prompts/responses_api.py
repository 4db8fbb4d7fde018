"""A body for /v1/responses, as the body of a chat completion."""

from typing import Any

from omni_batch.errors import RowError
from omni_batch.prompts.openai import as_function_tool
from omni_batch.prompts.values import expect, without_nulls

Json = dict[str, Any]

_TRANSLATED = ("input", "instructions", "max_output_tokens", "text", "reasoning", "include", "truncation")


def as_chat_body(body: Json) -> Json:
    """Keys that it does not know stay, to be refused by name."""
    if "input" not in body:
        raise RowError("read", "the body has no input.")
    if body.get("truncation", "disabled") != "disabled":
        raise RowError("read", "a line cannot ask for truncation; set prompt.truncate.")
    if others := set(body.get("include", ())) - {"reasoning.encrypted_content"}:
        raise RowError("read", f"include: {min(others)} is not supported.")
    if body.get("n", 1) != 1:
        raise RowError("read", "a response has one answer, so n must be 1.")
    system = [{"role": "system", "content": body["instructions"]}] if body.get("instructions") else []
    form = (expect(body.get("text"), dict, "text") or {}).get("format")
    choice = body.get("tool_choice")
    translated = {
        "messages": system + _messages(body["input"]),
        "max_completion_tokens": body.get("max_output_tokens"),
        "response_format": form and {"type": form.get("type"), "json_schema": form},
        "reasoning_effort": (expect(body.get("reasoning"), dict, "reasoning") or {}).get("effort"),
        "tools": list(map(_nested, expect(body.get("tools"), list, "tools") or ())),
        "tool_choice": _nested(choice) if isinstance(choice, dict) else choice,
    }
    return {key: value for key, value in body.items() if key not in _TRANSLATED} | without_nulls(translated)


def _messages(items: Any) -> list[Json]:
    """An assistant's reasoning, text and calls are items of their own, and here become one turn."""
    if isinstance(items, str):
        return [{"role": "user", "content": items}]
    messages: list[Json] = []

    def open_answer() -> Json:
        if not messages or messages[-1]["role"] != "assistant":
            messages.append({"role": "assistant"})
        return messages[-1]

    for item in expect(items, list, "input"):
        match item.get("type") or "message":
            case "message" if item["role"] == "assistant" and "content" not in (messages or [{}])[-1]:
                open_answer()["content"] = item["content"]
            case "message":
                messages.append({"role": item["role"], "content": item["content"]})
            case "reasoning":
                if text := "".join(part["text"] for part in item.get("content") or item.get("summary") or ()):
                    open_answer()["reasoning"] = text
            case "function_call":
                function = {"name": item["name"], "arguments": item["arguments"]}
                open_answer().setdefault("tool_calls", []).append(
                    {"id": item["call_id"], "function": function}
                )
            case "function_call_output":
                messages.append({"role": "tool", "tool_call_id": item["call_id"], "content": item["output"]})
            case other:
                raise RowError("read", f"an input item of type {other!r} is not supported.")
    return messages


def _nested(tool: Json) -> Json:
    if tool.get("type") != "function":
        raise RowError("read", f"a tool of type {tool.get('type')!r} is not supported; only functions are.")
    return as_function_tool(tool)

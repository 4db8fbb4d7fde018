"""The settings of an OpenAI request body, under vLLM's names."""

import json
from typing import Any

from omni_batch.errors import RowError
from omni_batch.prompts.values import expect

# Named alike in a body, with vLLM's extensions to it, and in sampling or pooling parameters.
SAME_KEYS = (
    *("n", "temperature", "top_p", "top_k", "min_p", "seed", "max_tokens", "min_tokens"),
    *("presence_penalty", "frequency_penalty", "repetition_penalty", "logit_bias", "prompt_logprobs"),
    *("stop", "stop_token_ids", "include_stop_str_in_output", "ignore_eos", "bad_words", "allowed_token_ids"),
    *("skip_special_tokens", "spaces_between_special_tokens", "structured_outputs", "dimensions"),
)
TEMPLATE_KEYS = ("reasoning_effort", "add_generation_prompt", "continue_final_message", "documents")
# For a server's routing, accounts and transport: they do not change the answer.
SERVER_KEYS = (
    *("model", "user", "metadata", "store", "service_tier", "stream", "stream_options", "request_id"),
    *("encoding_format", "prompt_cache_key", "safety_identifier"),
)
_TRANSLATED = (
    *("max_completion_tokens", "logprobs", "top_logprobs", "response_format", "echo"),
    *("tool_choice", "parallel_tool_calls"),
)
KEYS = frozenset((*SAME_KEYS, *TEMPLATE_KEYS, *SERVER_KEYS, *_TRANSLATED, "tools", "chat_template_kwargs"))


def sampling_of(body: dict[str, Any]) -> dict[str, Any]:
    if body.get("echo"):
        raise RowError("read", "echo is not supported; output.include can add the prompt and its logprobs.")
    sampling = {key: body[key] for key in SAME_KEYS if key in body}
    if "max_completion_tokens" in body:
        sampling["max_tokens"] = body["max_completion_tokens"]
    logprobs = body.get("logprobs", False)  # a switch in a chat, a count in a completion
    if logprobs is not False:
        sampling["logprobs"] = body.get("top_logprobs", 0) if logprobs is True else logprobs
    if structure := _structure(expect(body.get("response_format"), dict, "response_format") or {}):
        sampling["structured_outputs"] = structure
    return sampling


def tool_use_of(body: dict[str, Any]) -> dict[str, Any]:
    return {key: body[key] for key in ("tool_choice", "parallel_tool_calls") if key in body}


def checked_tool_use(use: dict[str, Any], tools: list[Any] | None, is_parsed: bool) -> dict[str, Any] | None:
    """In OpenAI's form, without its defaults. Where no calls are parsed, nothing is left of it."""
    choice = use.get("tool_choice") or "auto"
    if isinstance(choice, str) and choice.startswith("{"):
        choice = expect(choice, dict, "tool_choice")
    if choice not in ("auto", "none") and not (is_parsed and tools):
        missing = "tools" if is_parsed else "engine.tool_call_parser"
        raise RowError("read", f"tool_choice {choice!r} needs {missing}.")
    if not (is_parsed and tools):
        return None
    if choice not in ("auto", "none", "required"):
        name = as_function_tool(choice)["function"].get("name") if isinstance(choice, dict) else choice
        if name not in (names := [as_function_tool(tool)["function"].get("name") for tool in tools]):
            raise RowError("read", f"tool_choice names {name!r}, which is not among the tools: {names}.")
        choice = {"type": "function", "function": {"name": name}}
    checked = {} if choice == "auto" else {"tool_choice": choice}
    return (
        checked | ({"parallel_tool_calls": False} if use.get("parallel_tool_calls") is False else {}) or None
    )


def as_function_tool(tool: dict[str, Any]) -> dict[str, Any]:
    """Datasets often hold the function alone."""
    if isinstance(tool.get("function"), dict):
        return {"type": "function"} | tool
    return {"type": "function", "function": {key: each for key, each in tool.items() if key != "type"}}


def template_kwargs_of(body: dict[str, Any]) -> dict[str, Any]:
    given = expect(body.get("chat_template_kwargs"), dict, "chat_template_kwargs") or {}
    return {key: body[key] for key in TEMPLATE_KEYS if key in body} | given


def _structure(response_format: dict[str, Any]) -> dict[str, Any] | None:
    match response_format.get("type", "text"):
        case "text":
            return None
        case "json_object":
            return {"json_object": True}
        case "json_schema":
            schema = (response_format.get("json_schema") or {}).get("schema")
            if schema is None:
                raise RowError("read", "response_format has no json_schema.schema.")
            return {"json": expect(schema, dict, "response_format's schema")}
        case "structural_tag":
            return {"structural_tag": json.dumps(response_format)}
        case other:
            raise RowError("read", f"unknown response_format type {other!r}.")

"""The settings of an OpenAI request body, under vLLM's names."""

import json
from typing import Any

from omni_batch.errors import RowError
from omni_batch.prompts.values import expect

# Named alike in a body, with vLLM's extensions to it, and in sampling or pooling parameters.
_SAME = (
    *("n", "temperature", "top_p", "top_k", "min_p", "seed", "max_tokens", "min_tokens"),
    *("presence_penalty", "frequency_penalty", "repetition_penalty", "logit_bias", "prompt_logprobs"),
    *("stop", "stop_token_ids", "include_stop_str_in_output", "ignore_eos", "bad_words", "allowed_token_ids"),
    *("skip_special_tokens", "spaces_between_special_tokens", "structured_outputs", "dimensions"),
)
_TEMPLATE_KEYS = ("reasoning_effort", "add_generation_prompt", "continue_final_message", "documents")
# For a server's routing, accounts and transport: they do not change the answer.
_SERVER_KEYS = (
    *("model", "user", "metadata", "store", "service_tier", "stream", "stream_options", "request_id"),
    *("encoding_format", "parallel_tool_calls", "prompt_cache_key", "safety_identifier"),
)
_TRANSLATED = ("max_completion_tokens", "logprobs", "top_logprobs", "response_format", "tool_choice", "echo")
KEYS = frozenset((*_SAME, *_TEMPLATE_KEYS, *_SERVER_KEYS, *_TRANSLATED, "tools", "chat_template_kwargs"))


def sampling_of(body: dict[str, Any]) -> dict[str, Any]:
    if body.get("echo"):
        raise RowError("read", "echo is not supported; output.include can add the prompt and its logprobs.")
    sampling = {key: body[key] for key in _SAME if key in body}
    if "max_completion_tokens" in body:
        sampling["max_tokens"] = body["max_completion_tokens"]
    logprobs = body.get("logprobs", False)  # a switch in a chat, a count in a completion
    if logprobs is not False:
        sampling["logprobs"] = body.get("top_logprobs", 0) if logprobs is True else logprobs
    if structure := _structure(expect(body.get("response_format"), dict, "response_format") or {}):
        sampling["structured_outputs"] = structure
    return sampling


def tools_of(body: dict[str, Any]) -> list[dict[str, Any]] | None:
    choice = body.get("tool_choice", "auto")
    if choice not in ("auto", "none"):
        raise RowError("read", f"tool_choice {choice!r} is not supported; use auto, none or response_format.")
    return expect(body.get("tools"), list, "tools")


def template_kwargs_of(body: dict[str, Any]) -> dict[str, Any]:
    given = expect(body.get("chat_template_kwargs"), dict, "chat_template_kwargs") or {}
    return {key: body[key] for key in _TEMPLATE_KEYS if key in body} | given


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

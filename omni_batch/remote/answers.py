"""A server's response as an `Answer`. One of the wrong shape raises whatever reading it does."""

import base64
import json
from typing import Any

import numpy as np

from omni_batch.backend.messages import StageSettings
from omni_batch.columns.table import Answer, Logprobs
from omni_batch.errors import JobError, RowError
from omni_batch.records import Prompt

Json = dict[str, Any]


def read_answer(settings: StageSettings, prompt: Prompt, response: Json) -> Answer:
    if prompt.is_speech:
        answer = _transcript(settings, prompt, response)
    elif settings.stage.kind.generates:
        answer = _generated(settings.include, response)
    else:
        answer = _pooled(settings.stage.task, response["data"][0])
    # A null count would mark the row as unanswered.
    usage = response.get("usage") or {}
    answer.num_prompt_tokens = int(usage.get("prompt_tokens") or usage.get("input_tokens") or 0)
    answer.num_output_tokens = int(usage.get("completion_tokens") or usage.get("output_tokens") or 0)
    for name in settings.include - {"speech"}:
        if getattr(answer, name) is None and not (prompt.is_speech and settings.stage.prompt.request):
            raise JobError(f"model.endpoint: the server does not give {name}, which the job asks for.")
    return answer


def _generated(include: frozenset[str], response: Json) -> Answer:
    choice = response["choices"][0]
    message = choice["message"] if "message" in choice else {"content": choice["text"]}
    reason = _text(choice.get("finish_reason") or "stop")
    if reason in ("abort", "error"):  # as when vLLM shuts down
        raise ValueError(f"the answer broke off with the finish_reason {reason!r}")
    if reason == "content_filter" or (message.get("refusal") and not message.get("content")):
        raise RowError("validate", f"the server refused to answer: {message.get('refusal') or reason}")
    reasoning = message.get("reasoning") or message.get("reasoning_content")
    answer = Answer(_text(message.get("content") or ""), reason, reasoning=_text(reasoning or "") or None)
    answer.tool_calls = list(map(_tool_call, message.get("tool_calls") or ()))
    if not include:
        return answer
    of_prompt = response if "message" in choice else choice
    answer.prompt_token_ids, answer.output_token_ids = (
        of_prompt.get("prompt_token_ids"),
        choice.get("token_ids"),
    )
    if logprobs := choice.get("logprobs"):
        answer.logprobs = _logprobs(logprobs, answer.output_token_ids)
    elif not answer.generation:  # hosted servers give none for a tool call
        answer.logprobs = []
    if (positions := of_prompt.get("prompt_logprobs")) and answer.prompt_token_ids:
        answer.prompt_logprobs = list(map(_prompt_logprob, answer.prompt_token_ids, positions, strict=False))
    return answer


def _tool_call(call: Json) -> Json:
    arguments = call["function"].get("arguments") or "{}"
    function = {
        "name": _text(call["function"]["name"]),
        "arguments": arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False),
    }
    return {"id": _text(call.get("id") or "") or None, "type": "function", "function": function}


def _logprobs(logprobs: Json, token_ids: list[int] | None) -> Logprobs:
    """OpenAI's API names tokens by their text, and gives no ranks."""
    if "tokens" in logprobs:  # of a completion
        tops = logprobs.get("top_logprobs") or [None] * len(logprobs["tokens"])
        tops = [list((top or {}).items()) for top in tops]
        tokens = list(zip(logprobs["tokens"], logprobs["token_logprobs"], tops, strict=True))
    else:
        tokens = [
            (
                each["token"],
                each["logprob"],
                [(t["token"], t["logprob"]) for t in each.get("top_logprobs") or ()],
            )
            for each in logprobs["content"] or ()
        ]
    ids = token_ids if token_ids and len(token_ids) == len(tokens) else [None] * len(tokens)
    return [
        _token(text, logprob)
        | {"token_id": token_id, "top": [_token(*each) for each in sorted(top, key=lambda each: -each[1])]}
        for token_id, (text, logprob, top) in zip(ids, tokens, strict=True)
    ]


def _prompt_logprob(token_id: int, candidates: Json | None) -> Json:
    entries = {
        int(key): _token(each["decoded_token"], each["logprob"])
        | {"token_id": int(key), "rank": each["rank"]}
        for key, each in (candidates or {}).items()
    }
    if not entries:  # nothing predicts a prompt's first token
        return {"token_id": token_id}
    top = sorted((each for each in entries.values() if each["rank"] <= len(entries)), key=lambda e: e["rank"])
    return entries[token_id] | {"top": top}


def _token(text: str, logprob: float) -> Json:
    return {"token": _text(text or ""), "logprob": float(logprob)}


def _pooled(task: str, item: Json) -> Answer:
    if task == "score":
        return Answer(score=float(item["score"]))
    if task == "classify":
        return Answer(label=_text(item["label"] or ""), probabilities=np.array(item["probs"], np.float32))
    vector = item["embedding"]
    is_encoded = isinstance(vector, str)  # some servers ignore encoding_format
    return Answer(
        embedding=np.frombuffer(base64.b64decode(vector), "<f4") if is_encoded else np.array(vector, "<f4")
    )


def _transcript(settings: StageSettings, prompt: Prompt, response: Json) -> Answer:
    answer, excerpt = Answer(_text(response["text"]).strip(), "stop", tool_calls=[]), prompt.media[0].excerpt
    if prompt.speech_options(None, settings.stage.prompt.timestamps).timestamps:
        offset = excerpt.start if excerpt else 0
        answer.segments = [
            {
                "start": round(offset + float(each["start"]), 3),
                "end": round(offset + float(each["end"]), 3),
                "text": _text(each["text"]).strip(),
                "tokens": list(map(int, each.get("tokens") or ())),
                "avg_logprob": each.get("avg_logprob"),
            }
            for each in response["segments"]
        ]
    seconds = response.get("duration") or (response.get("usage") or {}).get("seconds")
    language = _text(response.get("language") or "") or None
    answer.speech = {
        "duration_s": seconds and float(seconds),
        "language": language,
        "segments": answer.segments,
    }
    return answer


def _text(value: Any) -> str:
    """Anything else, or half of a surrogate pair, would fail only as its whole batch is written."""
    if not isinstance(value, str):
        raise TypeError(f"expected text, found {type(value).__name__}")
    return value if value.isascii() else value.encode(errors="replace").decode()

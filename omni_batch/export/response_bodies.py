"""A request's output rows as the body of its response, for each URL of a batch file."""

import base64
import math
import zlib
from collections.abc import Callable
from functools import partial
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np

from omni_batch.prompts.batch_lines import scored_texts
from omni_batch.prompts.openai import sampling_of
from omni_batch.tasks import unit

Json = dict[str, Any]

_LOWEST_LOGPROB = -9999.0  # OpenAI's stand-in for minus infinity, which JSON cannot hold


class Origin(NamedTuple):
    name: str  # of the line, for its ids
    created: int
    model: str

    def head(self, tag: str, kind: str) -> Json:
        return {"id": f"{tag}-{self.name}", "object": kind, "created": self.created, "model": self.model}


def _usage(prompt: int, output: int = 0) -> Json:
    return {"prompt_tokens": prompt, "completion_tokens": output, "total_tokens": prompt + output}


def _completion(origin: Origin, asked: Json, samples: list[Json], is_chat: bool) -> Json:
    likeliest = sampling_of(asked).get("logprobs")
    of_prompt = {}
    if asked.get("prompt_logprobs") is not None and samples[0].get("prompt_logprobs"):
        of_prompt = {"prompt_logprobs": list(map(_candidates, samples[0]["prompt_logprobs"]))}
    choices = []
    for index, sample in enumerate(samples):
        if not sample.get("filtered"):
            tokens = None if likeliest is None else _with_likeliest(sample.get("logprobs"), likeliest)
            answer = _chat_answer(sample, tokens) if is_chat else _text_answer(sample, tokens) | of_prompt
            choices.append({"index": index, **answer, "finish_reason": sample["finish_reason"]})
    usage = _usage(samples[0]["num_prompt_tokens"], sum(each["num_output_tokens"] for each in samples))
    if is_chat:
        return origin.head("chatcmpl", "chat.completion") | {"choices": choices, **of_prompt, "usage": usage}
    return origin.head("cmpl", "text_completion") | {"choices": choices, "usage": usage}


def _response(origin: Origin, asked: Json, samples: list[Json]) -> Json:
    (sample,), output = samples, []
    status = "incomplete" if sample["finish_reason"] == "length" else "completed"
    if reasoning := sample.get("reasoning"):
        content: list[Json] = [{"type": "reasoning_text", "text": reasoning}]
        output.append({"id": f"rs_{origin.name}", "type": "reasoning", "summary": [], "content": content})
    if sample["generation"] or not sample.get("tool_calls"):
        content = [{"type": "output_text", "text": sample["generation"], "annotations": []}]
        output.append(
            {
                "id": f"msg_{origin.name}",
                "type": "message",
                "role": "assistant",
                "status": status,
                "content": content,
            }
        )
    for number, call in enumerate(sample.get("tool_calls") or ()):
        names = {"id": f"fc_{origin.name}-{number}", "call_id": call["id"]}
        output.append({**names, "type": "function_call", "status": status, **call["function"]})
    read, written = sample["num_prompt_tokens"], sample["num_output_tokens"]
    echoed = {"parallel_tool_calls": True, "tool_choice": "auto", "tools": []}
    echoed |= dict.fromkeys(("instructions", "max_output_tokens", "temperature", "top_p", "metadata", "text"))
    return {
        "id": f"resp_{origin.name}",
        "object": "response",
        "created_at": origin.created,
        "model": origin.model,
        "status": status,
        "incomplete_details": {"reason": "max_output_tokens"} if status == "incomplete" else None,
        "output": output,
        **{key: asked.get(key, default) for key, default in echoed.items()},
        "usage": {
            "input_tokens": read,
            "output_tokens": written,
            "total_tokens": read + written,
            # OpenAI's type requires these, which are not counted.
            "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
            "output_tokens_details": {"reasoning_tokens": 0},
        },
    }


def _embeddings(origin: Origin, asked: Json, samples: list[Json]) -> Json:
    def encoded(vector: list[float]) -> Any:
        is_base64 = asked.get("encoding_format") == "base64"
        return base64.b64encode(np.array(vector, "<f4").tobytes()).decode() if is_base64 else vector

    data = [
        {"index": index, "object": "embedding", "embedding": encoded(sample["embedding"])}
        for index, sample in enumerate(samples)
        if not sample.get("filtered")
    ]
    usage = _usage(sum(each["num_prompt_tokens"] for each in samples))
    return origin.head("embd", "list") | {"data": data, "usage": usage}


def _scored(asked: Json, samples: list[Json]) -> tuple[dict[int, float], Json]:
    """Each document's score, and the usage. `task: embed` has a row for each query and each document."""
    queries, _ = scored_texts(asked)
    usage = _usage(sum(each["num_prompt_tokens"] for each in samples))
    if "score" in samples[0]:
        scores = [each["score"] for each in samples]
    else:
        vectors = unit(np.array([each["embedding"] for each in samples]))
        scores = (vectors[: len(queries)] * vectors[len(queries) :]).sum(axis=1).tolist()
        samples = samples[len(queries) :]
    return {index: score for index, score in enumerate(scores) if not samples[index].get("filtered")}, usage


def _scores(origin: Origin, asked: Json, samples: list[Json]) -> Json:
    scores, usage = _scored(asked, samples)
    data = [{"index": index, "object": "score", "score": score} for index, score in scores.items()]
    return origin.head("score", "list") | {"data": data, "usage": usage}


def _ranking(origin: Origin, asked: Json, samples: list[Json]) -> Json:
    (scores, usage), (_, documents) = _scored(asked, samples), scored_texts(asked)
    results = [
        {"index": index, "relevance_score": scores[index]}
        | ({"document": {"text": documents[index]}} if asked.get("return_documents", True) else {})
        for index in sorted(scores, key=lambda index: -scores[index])[: asked.get("top_n") or None]
    ]
    del usage["completion_tokens"]
    return {"id": f"rerank-{origin.name}", "model": origin.model, "usage": usage, "results": results}


def _speech(origin: Origin, asked: Json, samples: list[Json], has_usage: bool) -> Json:
    text, speech = samples[0]["generation"], samples[0]["speech"]
    if asked.get("response_format") != "verbose_json":
        seconds = speech["duration_s"] if has_usage else None
        return {"text": text} | (
            {"usage": {"type": "duration", "seconds": math.ceil(seconds)}} if seconds else {}
        )
    segments = [
        {"id": number, "seek": int(each["start"]), **each, "temperature": asked.get("temperature", 0)}
        | {"compression_ratio": len(each["text"].encode()) / len(zlib.compress(each["text"].encode()))}
        | {"no_speech_prob": None}
        for number, each in enumerate(speech["segments"])
    ]
    return {
        "duration": speech["duration_s"],
        "language": speech["language"],
        "text": text,
        "segments": segments,
    }


BODIES: dict[str | None, Callable[[Origin, Json, list[Json]], Json]] = {
    "/v1/chat/completions": partial(_completion, is_chat=True),
    "/v1/completions": partial(_completion, is_chat=False),
    "/v1/responses": _response,
    "/v1/embeddings": _embeddings,
    "/v1/score": _scores,
    "/v1/rerank": _ranking,
    "/v1/audio/transcriptions": partial(_speech, has_usage=True),
    "/v1/audio/translations": partial(_speech, has_usage=False),
}


def _with_likeliest(tokens: list[Json] | None, count: int) -> list[Json]:
    """-1 asks for the whole vocabulary."""
    return [token | {"top": (token["top"] or [])[: None if count < 0 else count]} for token in tokens or ()]


def _chat_answer(sample: Json, tokens: list[Json] | None) -> Json:
    def entry(token: Json) -> Json:
        text = token["token"] or ""
        return {"token": text, "logprob": _logprob(token), "bytes": list(text.encode())}

    message = {"role": "assistant", "content": sample["generation"]}
    message |= {"reasoning": sample["reasoning"]} if "reasoning" in sample else {}
    if sample.get("tool_calls"):
        message |= {"content": sample["generation"] or None, "tool_calls": sample["tool_calls"]}
    content = [entry(token) | {"top_logprobs": list(map(entry, token["top"]))} for token in tokens or ()]
    return {"message": message, "logprobs": None if tokens is None else {"content": content}}


def _text_answer(sample: Json, tokens: list[Json] | None) -> Json:
    if tokens is None:
        return {"text": sample["generation"], "logprobs": None}
    texts = [token["token"] or "" for token in tokens]
    logprobs = {
        "text_offset": list(accumulate(map(len, texts), initial=0))[:-1],
        "token_logprobs": list(map(_logprob, tokens)),
        "tokens": texts,
        "top_logprobs": [
            {each["token"] or "": _logprob(each) for each in (*token["top"], token)} for token in tokens
        ],
    }
    return {"text": sample["generation"], "logprobs": logprobs}


def _candidates(token: Json) -> Json | None:
    if token["logprob"] is None:
        return None
    return {
        each["token_id"]: {"logprob": _logprob(each), "rank": each["rank"], "decoded_token": each["token"]}
        for each in (token, *token["top"])
    }


def _logprob(token: Json) -> float:
    return max(_LOWEST_LOGPROB, float(token["logprob"]))

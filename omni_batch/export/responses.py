"""responses.jsonl: the answers to an OpenAI batch file, in the shape that `vllm run-batch` gives them."""

import base64
import json
import tempfile
import time
from collections.abc import Iterator
from http import HTTPStatus
from itertools import accumulate, groupby
from operator import itemgetter
from typing import Any

import numpy as np

from omni_batch.arrow.python import to_python
from omni_batch.columns.schema import stage_fields
from omni_batch.columns.table import Widths
from omni_batch.config import Stage
from omni_batch.plan import Plan
from omni_batch.prompts.openai import sampling_of
from omni_batch.prompts.values import without_nulls
from omni_batch.store.layout import RESPONSES
from omni_batch.store.ledger import INDEX

Json = dict[str, Any]

_COLUMNS = (
    *("generation", "reasoning", "finish_reason", "logprobs", "prompt_logprobs", "embedding"),
    *("num_prompt_tokens", "num_output_tokens", "error", "error_stage", "filtered"),
)
_LOWEST_LOGPROB = -9999.0  # OpenAI's stand-in for minus infinity, which JSON cannot hold
_ROWS_AT_ONCE = 256


def export_responses(plan: Plan) -> None:
    """Write one line for each request of a complete job, in order. Other sources have no such file."""
    if plan.source.format != "openai_batch":
        return
    created = int(time.time())
    with tempfile.NamedTemporaryFile(prefix="omni_batch-responses-") as file:
        for index, (request, samples) in enumerate(zip(_requests(plan), _answers(plan), strict=True)):
            line = _line(plan, f"{plan.digest[:12]}-{index}", created, request, samples)
            file.write(line.encode(errors="backslashreplace") + b"\n")
        file.flush()
        plan.folder.upload(RESPONSES, file.name)


def _requests(plan: Plan) -> Iterator[Json]:
    """From the source, since the output need not keep these columns."""
    names = ["custom_id", "url", "body"]
    for batch in plan.source.read(range(plan.source.num_rows), names):
        for values in zip(*(to_python(batch.table[name]) for name in names), strict=True):
            yield dict(zip(names, values, strict=True))


def _answers(plan: Plan) -> Iterator[list[Json]]:
    """The samples of each row."""
    job, stage = plan.job, plan.job.stages[-1]
    present = {field.name for field in stage_fields(job, stage, Widths())}
    names = {job.prefix(stage) + name: name for name in _COLUMNS if job.prefix(stage) + name in present}
    for part in plan.ledger(len(job.stages) - 1).read(range(plan.source.num_rows), [*names, INDEX]):
        batches = part.rename_columns(names).to_batches(_ROWS_AT_ONCE)
        rows = (row for batch in batches for row in batch.to_pylist())
        yield from (list(samples) for _, samples in groupby(rows, itemgetter(INDEX)))


def _line(plan: Plan, name: str, created: int, request: Json, samples: list[Json]) -> str:
    custom_id = request["custom_id"] or ""  # a line that is not JSON has none

    def line(error: Json | None, body: Json | None) -> str:
        response = {"status_code": error["code"] if error else 200, "request_id": f"req_{name}", "body": body}
        head = {"id": f"batch_req_{name}", "custom_id": custom_id}
        whole = {**head, "response": response, "error": error and {"error": error}}
        return json.dumps(whole, ensure_ascii=False, default=str)

    stage = plan.job.stages[-1]
    try:
        if error := _error(stage, request["url"], samples):
            return line(error, None)
        asked = request["body"] if isinstance(request["body"], dict) else {}
        tag, kind, content = _content(request["url"], asked, samples)
        prompt, output = samples[0]["num_prompt_tokens"], sum(each["num_output_tokens"] for each in samples)
        usage = {"prompt_tokens": prompt, "completion_tokens": output, "total_tokens": prompt + output}
        head = {"id": f"{tag}-{name}", "object": kind, "created": created, "model": stage.model.name}
        return line(None, {**head, **content, "usage": usage})
    except Exception as cause:  # a request may hold anything, if a function or a template stood in for it
        message = f"the answer is in data/, but cannot be written as a response to this request: {cause}"
        return line(_error_of(HTTPStatus.INTERNAL_SERVER_ERROR, message), None)


def _error(stage: Stage, url: str | None, samples: list[Json]) -> Json | None:
    status, failed = HTTPStatus.BAD_REQUEST, next((each for each in samples if each["error"]), None)
    if failed:
        message = failed["error"]
        status = HTTPStatus.INTERNAL_SERVER_ERROR if failed["error_stage"] == "engine" else status
    elif url not in stage.kind.openai_urls:
        served = " and ".join(stage.kind.openai_urls) or "no URL"
        message = f"the url is {url}, and a job with `task: {stage.task}` answers {served}."
    elif all(each.get("filtered") for each in samples):
        message = "the job's function filtered this request out."
    else:
        return None
    return _error_of(status, message)


def _error_of(status: HTTPStatus, message: str) -> Json:
    kind = "BadRequestError" if status == HTTPStatus.BAD_REQUEST else "InternalServerError"
    return {"message": message, "type": kind, "param": None, "code": status.value}


def _content(url: str, asked: Json, samples: list[Json]) -> tuple[str, str, Json]:
    """The start of a response's id, its `object`, and its answers."""
    if url == "/v1/embeddings":
        vector = samples[0]["embedding"]
        if asked.get("encoding_format") == "base64":
            vector = base64.b64encode(np.array(vector, "<f4").tobytes()).decode()
        return "embd", "list", {"data": [{"index": 0, "object": "embedding", "embedding": vector}]}
    is_chat = url == "/v1/chat/completions"
    likeliest = sampling_of(without_nulls(asked)).get("logprobs")
    of_prompt = {}
    if asked.get("prompt_logprobs") is not None and samples[0].get("prompt_logprobs"):
        of_prompt = {"prompt_logprobs": list(map(_candidates, samples[0]["prompt_logprobs"]))}
    choices = []
    for index, sample in enumerate(samples):
        if not sample.get("filtered"):
            tokens = None if likeliest is None else _with_likeliest(sample.get("logprobs"), likeliest)
            answer = _chat_answer(sample, tokens) if is_chat else _text_answer(sample, tokens) | of_prompt
            choices.append({"index": index, **answer, "finish_reason": sample["finish_reason"]})
    if is_chat:
        return "chatcmpl", "chat.completion", {"choices": choices, **of_prompt}
    return "cmpl", "text_completion", {"choices": choices}


def _with_likeliest(tokens: list[Json] | None, count: int) -> list[Json]:
    """-1 asks for the whole vocabulary."""
    return [token | {"top": (token["top"] or [])[: None if count < 0 else count]} for token in tokens or ()]


def _chat_answer(sample: Json, tokens: list[Json] | None) -> Json:
    def entry(token: Json) -> Json:
        text = token["token"] or ""
        return {"token": text, "logprob": _logprob(token), "bytes": list(text.encode())}

    message = {"role": "assistant", "content": sample["generation"]}
    message |= {"reasoning": sample["reasoning"]} if "reasoning" in sample else {}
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

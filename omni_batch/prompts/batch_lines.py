"""A line of an OpenAI batch file, whose URL says how to read its body."""

from typing import Any

from omni_batch.errors import RowError, suggest
from omni_batch.media import cells
from omni_batch.prompts import openai
from omni_batch.prompts.requests import Fields, read_request, with_inputs
from omni_batch.prompts.responses_api import as_chat_body
from omni_batch.prompts.values import expect, without_nulls
from omni_batch.records import Speech
from omni_batch.tasks import TASKS, Task

_URLS = list(dict.fromkeys(url for task in TASKS.values() for url in task.openai_urls))
# Their bodies hold a prompt that serves other tasks too, as when a file's chats are embedded.
_PLAIN_URLS = (None, "/v1/chat/completions", "/v1/completions", "/v1/embeddings")
_PAIR_KEYS = (
    *(("queries", "documents"), ("query", "documents"), ("queries", "items")),
    *(("text_1", "text_2"), ("data_1", "data_2")),
)
_SCORE_KEYS = ("use_activation", "priority", "top_n", "return_documents")
_SPEECH_KEYS = (
    *("file_url", "language", "to_language", "prompt", "hotwords"),
    *("response_format", "timestamp_granularities", "max_completion_tokens"),
)


def canonical_url(url: str | None) -> str | None:
    """As in `vllm run-batch`, anything may stand before /score and /rerank."""
    return next((f"/v1{end}" for end in ("/score", "/rerank") if url and url.endswith(end)), url)


def url_objection(url: str | None, task: Task) -> str | None:
    if (known := canonical_url(url)) in task.openai_urls:
        return None
    if known not in _URLS:
        return f"unknown url {url!r}.{suggest(url or '', _URLS)} The urls are {', '.join(_URLS)}."
    needed, own = (
        next(name for name, each in reversed(TASKS.items()) if fits(each))
        for fits in (lambda each: known in each.openai_urls, lambda each: isinstance(task, type(each)))
    )
    return f"the url {url} needs `task: {needed}`, and this job has `task: {own}`."


def read_line(value: Any, url: str | None, task: Task) -> Fields:
    if url in _PLAIN_URLS and not task.takes_pair:
        return read_request(value, task.pools)
    if objection := url_objection(url, task):
        raise RowError("read", objection)
    body = without_nulls(expect(value, dict, "the body") or {})
    if url == "/v1/responses":
        return read_request(as_chat_body(body))
    if url in ("/v1/audio/transcriptions", "/v1/audio/translations"):
        return _speech(body, translates=url.endswith("translations"))
    return _scores(body, task)


def scored_texts(body: dict[str, Any]) -> tuple[list[str], list[str]]:
    """The queries and the documents."""
    for keys in _PAIR_KEYS:
        if all(key in body for key in keys):
            _refuse_other_keys(body, (*keys, *_SCORE_KEYS))
            queries, documents = (body[key] if isinstance(body[key], list) else [body[key]] for key in keys)
            if not documents or not all(isinstance(text, str) for text in (*queries, *documents)):
                raise RowError("read", f"{' and '.join(keys)} should each be a text, or a list of texts.")
            if len(queries) not in (1, len(documents)):
                raise RowError("read", f"{len(queries)} queries do not pair with {len(documents)} documents.")
            return queries, documents
    raise RowError("read", f"the body has none of: {'; '.join(map(' and '.join, _PAIR_KEYS))}.")


def _scores(body: dict[str, Any], task: Task) -> Fields:
    queries, documents = scored_texts(body)
    if (top_n := expect(body.get("top_n", 0), int, "top_n")) < 0:
        raise RowError("read", f"top_n should not be negative; found {top_n}.")
    fields = {
        "sampling": {key: body[key] for key in ("use_activation",) if key in body},
        "priority": expect(body.get("priority", 0), int, "priority"),
        "extras": {},
    }
    if not task.takes_pair:  # the response holds their cosines
        return with_inputs(fields, [{"text": text} for text in (*queries, *documents)])
    pairs = zip(queries * (len(documents) // len(queries)), documents, strict=True)
    return with_inputs(fields, [{"text": query, "text_pair": document} for query, document in pairs])


def _speech(body: dict[str, Any], translates: bool) -> Fields:
    _refuse_other_keys(body, (*_SPEECH_KEYS, *openai.SAME_KEYS))
    if (form := body.get("response_format", "json")) not in ("json", "text", "verbose_json"):
        raise RowError("read", f"response_format should be json, text or verbose_json; found {form!r}.")
    if "word" in body.get("timestamp_granularities", ()):
        raise RowError("read", "timestamp_granularities: times are given for segments, and not for words.")
    if (clip := cells.one_item(expect(body.get("file_url"), str, "file_url"), "audio")) is None:
        raise RowError("read", "the body has no file_url.")
    sampling = {"temperature": 0} | openai.sampling_of(body | {"response_format": None})
    if sampling.get("n", 1) != 1:
        raise RowError("read", "a transcription has one answer, so n must be 1.")
    language, hint, hotwords, to_language = (
        expect(body.get(key), str, key) for key in ("language", "prompt", "hotwords", "to_language")
    )
    is_verbose = form == "verbose_json"
    return {
        "media": (clip,),
        "speech": Speech(language, is_verbose, translates, hint or "", hotwords, to_language),
        "sampling": sampling | ({"logprobs": 0} if is_verbose else {}),  # for each segment's avg_logprob
        "extras": {},
    }


def _refuse_other_keys(body: dict[str, Any], known: tuple[str, ...]) -> None:
    for key in body:
        if key not in known and key not in openai.SERVER_KEYS:
            raise RowError("read", f"the request has the unknown key {key!r}.{suggest(key, known)}")

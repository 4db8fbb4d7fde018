"""A prompt as an HTTP request. vLLM's additions to OpenAI's API are sent only where the job uses them."""

import json
from dataclasses import replace
from typing import Any, NamedTuple

from omni_batch.backend.messages import MAX_SAMPLES, StageSettings, Work
from omni_batch.backend.seeds import sample_seed
from omni_batch.config import Stage
from omni_batch.errors import RowError, suggest
from omni_batch.prompts.openai import TEMPLATE_KEYS, as_function_tool
from omni_batch.prompts.values import without_nulls
from omni_batch.records import Media, Prompt, Tensor
from omni_batch.remote.checks import unknown_option
from omni_batch.remote.media import audio_file, content_part

Json = dict[str, Any]

_EXTRAS = ("mm_processor_kwargs", "cache_salt")
_NEED_TOKEN_IDS = frozenset(("prompt_token_ids", "output_token_ids", "prompt_logprobs"))
_SILENCE = Media("audio", Tensor(bytes(32_000), (8000,), "float32"), digest="silence")


class HttpRequest(NamedTuple):
    path: str  # from the base URL
    body: Json
    file: tuple[str, bytes] | None = None  # with one, the body's keys are the fields of a form


def samples_of(stage: Stage, work: Work) -> list[Prompt]:
    """One for each sample, since a server may ignore `n`, and gives one token count for all choices."""
    prompt, own = work.prompt, work.prompt.sampling or {}
    if objection := own and unknown_option(stage, own):
        raise RowError("validate", objection)
    if (name := prompt.adapter) is not None and name not in (adapters := stage.model.adapters):
        raise RowError("validate", f"adapter {name!r} is not in model.adapters.{suggest(name, adapters)}")
    sampling = stage.sampling | own
    count, seed = sampling.get("n"), sampling.get("seed")
    count = 1 if count is None else count
    if type(count) is not int or not 0 < count <= MAX_SAMPLES:
        raise RowError("validate", f"n should be a whole number from 1 to {MAX_SAMPLES}; found {count!r}.")
    if seed is None:
        return [prompt] * count
    if type(seed) is not int:
        raise RowError("validate", f"seed should be a whole number; found {seed!r}.")
    seeds = (sample_seed(seed, "seed" in own, work.identity, sample) for sample in range(count))
    return [replace(prompt, sampling=own | {"seed": each}) for each in seeds]


def probe(stage: Stage, like: Prompt | None = None) -> Prompt:
    """A tiny request that any working server answers, to the same path as `like` or the stage's prompts."""
    config = stage.prompt
    if like.is_speech if like else config.transcribes:
        return Prompt(media=(_SILENCE,))
    sampling = {"max_tokens": 16, "min_tokens": None} if stage.kind.generates else None
    is_raw = config.text or config.token_ids or (config.request and stage.kind.pools)
    if like.messages is None if like else is_raw:
        return Prompt(text="Hello", text_pair="Hello" if stage.kind.takes_pair else None, sampling=sampling)
    return Prompt(messages=[{"role": "user", "content": "Hello"}], sampling=sampling)


def http_request(settings: StageSettings, prompt: Prompt) -> HttpRequest:
    stage = settings.stage
    if prompt.embeds or (prompt.media and prompt.messages is None and not prompt.is_speech):
        raise RowError("validate", "a server takes no prompt embeddings, and media only in a chat.")
    if others := sorted((prompt.extras or {}).keys() - _EXTRAS):
        raise RowError("validate", f"a server does not take {others[0]}.")
    body = without_nulls(stage.sampling | (prompt.sampling or {})) | (prompt.extras or {})
    body.pop("n", None)
    body["model"] = prompt.adapter or stage.model.adapter or stage.model.name
    if prompt.is_speech:
        return _speech(settings, prompt, body)
    if prompt.messages is not None:
        body |= _chat(settings, prompt)
    return _generation(settings, prompt, body) if stage.kind.generates else _pooling(stage, prompt, body)


def _chat(settings: StageSettings, prompt: Prompt) -> Json:
    parts = (content_part(media, settings.limits) for media in prompt.media)
    messages = [
        message | {"content": [part if "text" in part else next(parts) for part in message["content"]]}
        if isinstance(message["content"], list)
        else message
        for message in prompt.messages or ()
    ]
    arguments = dict(prompt.chat_template_kwargs or {})
    body: Json = {"messages": messages} | {
        key: arguments.pop(key) for key in TEMPLATE_KEYS if key in arguments
    }
    if arguments:
        body["chat_template_kwargs"] = arguments
    if prompt.tools:
        body |= {"tools": list(map(as_function_tool, prompt.tools)), **(prompt.tool_use or {})}
    if frames := settings.stage.prompt.video_frames:
        body["media_io_kwargs"] = {"video": {"num_frames": frames}}
    return body


def _generation(settings: StageSettings, prompt: Prompt, body: Json) -> HttpRequest:
    for key in ("logprobs", "prompt_logprobs"):
        count = body.pop(key, 0)
        if key in settings.include:
            body[key] = count
    if settings.include & _NEED_TOKEN_IDS:
        body["return_token_ids"] = True
    if response_format := _response_format(body.get("structured_outputs")):
        del body["structured_outputs"]
        body["response_format"] = response_format
    if prompt.messages is None:  # with no max_tokens at all, a completion stops after 16
        return HttpRequest(
            "completions", {"prompt": prompt.token_ids or prompt.text, "max_tokens": None} | body
        )
    if "logprobs" in body:
        body |= {"logprobs": True, "top_logprobs": body["logprobs"]}
    return HttpRequest("chat/completions", body)


def _response_format(structure: Any) -> Json | None:
    """OpenAI's own way to ask for JSON. Other structures are for vLLM alone."""
    given = without_nulls(structure) if isinstance(structure, dict) else {}
    if given == {"json_object": True}:
        return {"type": "json_object"}
    if given.keys() != {"json"}:
        return None
    schema = json.loads(given["json"]) if isinstance(given["json"], str) else given["json"]
    return {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}


def _pooling(stage: Stage, prompt: Prompt, body: Json) -> HttpRequest:
    if stage.kind.takes_pair:
        return HttpRequest("score", body | {"text_1": prompt.text, "text_2": prompt.text_pair})
    if prompt.messages is None:
        body["input"] = prompt.token_ids or prompt.text
    else:
        body.setdefault("add_generation_prompt", True)  # as the local engine renders a chat
    if stage.task == "classify":
        return HttpRequest("../classify", body)
    return HttpRequest("embeddings", body | {"encoding_format": "base64"})


def _speech(settings: StageSettings, prompt: Prompt, body: Json) -> HttpRequest:
    if len(prompt.media) != 1:
        raise RowError(
            "validate", f"a server transcribes one clip at a time; the row has {len(prompt.media)}."
        )
    speech = prompt.speech_options(settings.stage.prompt.language, settings.stage.prompt.timestamps)
    body.pop("logprobs", None)
    fields = {
        "max_completion_tokens": body.pop("max_tokens", None),
        "language": speech.language,
        "prompt": speech.hint or None,
        "hotwords": speech.hotwords,
        "to_language": speech.to_language,
        "response_format": "verbose_json" if speech.timestamps else "json",
    }
    kind, content = audio_file(prompt.media[0], settings.limits, ("wav", "mp3", "flac", "ogg"))
    path = "audio/translations" if speech.translates else "audio/transcriptions"
    return HttpRequest(path, body | without_nulls(fields), (f"clip.{kind}", content))

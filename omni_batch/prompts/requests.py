"""A request dict, in vLLM's style or as an OpenAI body, to the fields of a `Prompt`."""

from dataclasses import replace
from typing import Any, get_args

from omni_batch.arrow import tensors
from omni_batch.errors import RowError, suggest
from omni_batch.media import cells
from omni_batch.prompts import openai
from omni_batch.prompts.conversations import read_conversation
from omni_batch.prompts.values import expect, without_nulls
from omni_batch.records import Media, Modality, Tensor

Fields = dict[str, Any]  # keyword arguments of Prompt

ARRAY_KEYS = frozenset(("prompt_embeds", "negative_prompt_embeds", "multi_modal_data", "encoder_prompt"))
_MOST_INPUTS = 16_384
_FORMS = ("messages", "prompt_embeds", "prompt_token_ids", "prompt", "input")
_EXTRAS = {
    "mm_processor_kwargs": dict,
    "cache_salt": str,
    "additional_information": dict,
    "model_intermediate_buffer": dict,
    "negative_prompt": str,
}
_KEYS = {*_FORMS, *_EXTRAS, *ARRAY_KEYS, *openai.KEYS, "decoder_prompt", "multi_modal_uuids", "priority"}


def read_request(value: Any, takes_several: bool = False) -> Fields:
    """With `takes_several`, `input` may be a list of prompts."""
    if isinstance(value, str) and not value.lstrip().startswith("{"):
        return {"text": value}
    request = without_nulls(expect(value, dict, "the request") or {})
    if "encoder_prompt" in request:
        request = _as_one_prompt(request)
    for key in request:
        if key not in _KEYS:
            raise RowError("read", f"the request has the unknown key {key!r}.{suggest(key, _KEYS)}")
    extras = {key: expect(request[key], kind, key) for key, kind in _EXTRAS.items() if key in request}
    if "negative_prompt_embeds" in request:
        extras["negative_prompt_embeds"] = tensors.as_embedding(request["negative_prompt_embeds"])
    fields = {
        "media": _media(request),
        "sampling": openai.sampling_of(request),
        "tools": expect(request.get("tools"), list, "tools"),
        "tool_use": openai.tool_use_of(request),
        "chat_template_kwargs": openai.template_kwargs_of(request),
        "priority": expect(request.get("priority", 0), int, "priority"),
        "extras": extras,
    }
    inputs = request.get("input")
    if takes_several and isinstance(inputs, list) and len(inputs) > 1 and isinstance(inputs[0], str | list):
        return with_inputs(fields, [_form(request | {"input": [each]}) for each in inputs])
    return _form(request) | fields


def with_inputs(fields: Fields, inputs: list[Fields]) -> Fields:
    """Each of several inputs gets an output row, as each of `n` samples does."""
    if len(inputs) == 1:
        return fields | inputs[0]
    if len(inputs) > _MOST_INPUTS:
        raise RowError("read", f"the request has {len(inputs)} inputs, and may have {_MOST_INPUTS}.")
    if any("messages" in each for each in inputs):
        raise RowError("read", "each of several inputs should be a text, or a list of token ids.")
    return fields | {"inputs": tuple(inputs), "sampling": fields["sampling"] | {"n": len(inputs)}}


def read_token_ids(value: Any) -> list[int]:
    if isinstance(value, Tensor):
        value = tensors.to_numpy(value).tolist()
    token_ids = expect(value, list, "the token ids")
    if not token_ids or set(map(type, token_ids)) != {int}:
        raise RowError("read", "expected token ids: a list of one or more integers, with no null.")
    return token_ids


def _form(request: dict[str, Any]) -> Fields:
    """As in vLLM, embeddings go before token ids, and token ids before text."""
    given = [key for key in _FORMS if key in request and request[key] not in ("", [])]
    if len(given) > 1 and not {"messages", "input"}.isdisjoint(given):
        raise RowError("read", f"the request has both {given[0]} and {given[1]}; give one prompt.")
    if "messages" in request:
        return {"messages": read_conversation(request["messages"])}
    if "prompt_embeds" in request:
        if isinstance(request["prompt_embeds"], str):
            raise RowError(
                "read", "prompt_embeds in base64 is a pickle, which is never loaded; give an array."
            )
        return {"embeds": tensors.as_embedding(request["prompt_embeds"])}
    if "prompt_token_ids" in request:
        return {"token_ids": read_token_ids(request["prompt_token_ids"])}
    prompt = request.get("prompt", request.get("input"))
    if prompt is None:
        raise RowError("read", f"the request has none of {', '.join(_FORMS)}.")
    if isinstance(prompt, list) and prompt and isinstance(prompt[0], dict):
        return {"messages": read_conversation(prompt)}
    if isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list):
        if len(prompt) > 1:
            raise RowError("read", f"the request has {len(prompt)} prompts; give each a row of its own.")
        prompt = prompt[0]
    return {"text": prompt} if isinstance(prompt, str) else {"token_ids": read_token_ids(prompt)}


def _as_one_prompt(request: dict[str, Any]) -> dict[str, Any]:
    """vLLM's explicit form for Whisper, in which the encoder has the media and the decoder the text."""
    encoder, decoder = request.pop("encoder_prompt"), request.pop("decoder_prompt", "")
    if not isinstance(encoder, dict) or encoder.get("prompt") or encoder.get("prompt_token_ids"):
        raise RowError("read", "encoder_prompt may hold only media; put the text in decoder_prompt.")
    decoder = decoder if isinstance(decoder, dict) else {"prompt": decoder}
    return without_nulls(encoder) | without_nulls(decoder) | request


def _media(request: dict[str, Any]) -> tuple[Media, ...]:
    data = without_nulls(expect(request.get("multi_modal_data"), dict, "multi_modal_data") or {})
    uuids = without_nulls(expect(request.get("multi_modal_uuids"), dict, "multi_modal_uuids") or {})
    media: list[Media] = []
    for modality in data | uuids:
        if modality not in get_args(Modality):
            hint = suggest(modality, get_args(Modality))
            raise RowError("read", f"the request has the unknown modality {modality!r}.{hint}")
        media += _with_uuids(_items(data.get(modality, []), modality), uuids.get(modality), modality)  # type: ignore[arg-type]
    return tuple(media)


def _items(value: Any, modality: Modality) -> list[Media]:
    """vLLM tells embeddings from media by their being torch tensors; here only the shape is left to tell."""
    first = value[0] if isinstance(value, list) and value and isinstance(value[0], Tensor) else value
    is_embedding = (
        isinstance(first, Tensor)
        and first.dtype in tensors.FLOATS
        and len(first.shape) in (2, 3)
        and first.shape[-1] > 8
        and (modality != "audio" or len(first.shape) == 3 or first.shape[0] > 8)
    )
    found = (cells.embeddings_in if is_embedding else cells.media_in)(value, modality)
    return [item for item in found if item]


def _with_uuids(items: list[Media], uuids: Any, modality: Modality) -> list[Media]:
    if uuids is None:
        return items
    uuids = uuids if isinstance(uuids, list) else [uuids]
    if len(uuids) != len(items):
        counts = f"{len(uuids)} uuids for {len(items)} items"
        raise RowError("read", f"multi_modal_uuids does not match the {modality} data: {counts}.")
    return [replace(item, uuid=expect(uuid, str, "a uuid")) for item, uuid in zip(items, uuids, strict=True)]

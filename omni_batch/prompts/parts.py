"""A turn's content, in the shapes that APIs and training tools give it, as text and media."""

from dataclasses import replace
from typing import Any

from omni_batch.errors import RowError
from omni_batch.media import cells
from omni_batch.prompts.placement import ContentPart, Slot
from omni_batch.prompts.values import expect, without_nulls
from omni_batch.records import Modality

_TEXT_PARTS = ("text", "input_text", "output_text", "refusal")
_MEDIA_PARTS: dict[str, Modality] = {
    "image": "image",
    "image_url": "image",
    "input_image": "image",
    "image_pil": "image",
    "image_embeds": "image",
    "audio": "audio",
    "audio_url": "audio",
    "input_audio": "audio",
    "audio_embeds": "audio",
    "video": "video",
    "video_url": "video",
    "video_embeds": "video",
}
# Where other APIs keep an item. Taking such a part for an empty one would put another item in its place.
_FOREIGN_KEYS = ("source", "data", "file_id", "file_name", "inline_data")


def read_content(content: Any) -> str | list[ContentPart]:
    if isinstance(content, str):
        return content
    if not isinstance(content, list | dict):
        raise RowError("read", f"a turn's content should be text or parts; found {type(content).__name__}.")
    parts = [
        part for given in (content if isinstance(content, list) else [content]) for part in _parts(given)
    ]
    texts = [part for part in parts if isinstance(part, str)]
    return "\n".join(texts) if len(texts) == len(parts) else parts  # as vLLM joins them


def _parts(part: Any) -> list[ContentPart]:
    """A part with no type gives one for each of its keys, as `{"image": ..., "text": ...}` does."""
    if isinstance(part, str):
        return [part]
    part = without_nulls(expect(part, dict, "a content part") or {})
    held = [key for key in (*_MEDIA_PARTS, "text") if part.get(key, "") != ""]
    if not (kind := part.get("type")) and len(held) > 1:
        return [each for key in held for each in _parts({key: part[key]})]
    kind = kind or next((key for key in (*held, *_MEDIA_PARTS, "text") if key in part), None)
    if kind not in (*_TEXT_PARTS, *_MEDIA_PARTS):
        known = ", ".join((*_TEXT_PARTS, *_MEDIA_PARTS))
        raise RowError("read", f"a content part has the type {kind!r}; expected one of {known}.")
    if other := [key for key in held if _MEDIA_PARTS.get(key) != _MEDIA_PARTS.get(kind)]:
        raise RowError(
            "read", f"a part of type {kind!r} also holds {other[0]!r}; give that a part of its own."
        )
    return [_text(part) if kind in _TEXT_PARTS else _media(part, kind)]


def _text(part: dict[str, Any]) -> str:
    text = part.get("text", part.get("refusal", part.get("value")))
    if not isinstance(text, str):
        raise RowError("read", "a text part has no text.")
    return text


def _media(part: dict[str, Any], kind: str) -> ContentPart:
    modality = _MEDIA_PARTS[kind]
    keys = (kind, f"{modality}_url", "url", "path", "bytes", "value", modality, "base64")
    value = next((part[key] for key in keys if key in part), None)
    if value is None and (foreign := [key for key in (*_FOREIGN_KEYS, *_MEDIA_PARTS) if key in part]):
        raise RowError("read", f"a part of type {kind!r} has its data in {foreign[0]!r}; expected {kind!r}.")
    if kind == "input_audio" and isinstance(value, dict):
        value = f"data:;base64,{value['data']}"
    if kind.endswith("_embeds"):
        if isinstance(value, str):
            raise RowError("read", f"{kind} in base64 is a pickle, which is never loaded; give an array.")
        (media,) = cells.embeddings_in(value, modality)
    else:
        media = cells.one_item(value, modality)
    return Slot(modality) if media is None else replace(media, uuid=expect(part.get("uuid"), str, "uuid"))

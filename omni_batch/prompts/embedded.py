"""Media and tensors that only a column's values give away: data URLs, base64, and arrays in JSON."""

import json
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Any

import pyarrow as pa

from omni_batch.arrow.types import nested_types
from omni_batch.config.prompt import PromptConfig
from omni_batch.media.cells import is_bare_base64

_DATA_URL = re.compile(r"data:[^,\s]{0,200};base64,")
_MARKS = (";base64,", "__tensor__", "input_audio")  # JSON text with none of these is not worth parsing
_TEXT = (pa.string(), pa.large_string(), pa.string_view())


def may_embed_media(schema: pa.Schema, configs: Sequence[PromptConfig]) -> list[str]:
    """JSON columns, and those with text in them from which a prompt takes media or tensors."""
    used = {name for each in configs for name in (each.messages, each.request, *each.additional_information)}
    used |= {name for each in configs for name in (*each.images, *each.audio, *each.video)}
    return [
        field.name
        for field in schema
        if any(
            isinstance(kind, pa.JsonType) or (field.name in used and kind in _TEXT)
            for kind in nested_types(field.type)
        )
    ]


def embeds_media(values: Iterable[Any]) -> bool:
    """A data URL that is merely quoted in a longer text does not count."""
    return any(map(_embeds_media, values))


def _embeds_media(value: Any) -> bool:
    if isinstance(value, dict):
        return bool(value.get("__tensor__") or value.get("input_audio")) or embeds_media(value.values())
    if isinstance(value, list):
        return embeds_media(value)
    if not isinstance(value, str):
        return False
    if value.startswith(("{", "[", '"')) and any(mark in value for mark in _MARKS):
        with suppress(ValueError, RecursionError):
            return _embeds_media(json.loads(value))
    first = (
        value.split(value[1], 2)[1] if value.startswith(("['", '["')) else value
    )  # of a list in a CSV cell
    return bool(_DATA_URL.match(first)) or is_bare_base64(first)

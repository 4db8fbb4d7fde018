"""A cell's value to `Media`, undecoded."""

import ast
import base64
import json
import re
from typing import Any
from urllib.parse import unquote_to_bytes

from omni_batch.arrow import tensors
from omni_batch.errors import RowError
from omni_batch.media.identity import with_content
from omni_batch.records import Media, Modality, Tensor

# Where a struct keeps its item, in order of preference: `datasets` cells have both bytes and a path.
_ITEM_KEYS = ("bytes", "array", "frames", "path", "url")
_RATE_KEYS = ("sampling_rate", "sample_rate", "fps")
# The starts, in base64, of JPEG, PNG, GIF, RIFF (WebP, WAV), TIFF, BMP, FLAC, Ogg, MP3, Matroska and MP4.
_BASE64_START = re.compile(
    r"/9j/|iVBORw0K|R0lGOD|UklGR|SUkqA|TU0AK|Qk.{6}AAAA|ZkxhQ|T2dnU|SUQz|GkXfo|AAAA.{2}Z0eXB"
)
_BASE64 = re.compile(r"[A-Za-z0-9+/\r\n]{48,}={0,2}\s*")
_MAX_PATH_CHARS = 4096


def media_in(value: Any, modality: Modality) -> list[Media | None]:
    """The items of a cell. A null stays as None, so that the items after it keep their numbers."""
    if isinstance(value, str) and value.startswith('["') and value.endswith('"]'):
        value = json.loads(value)  # a list of paths in a CSV cell
    elif isinstance(value, str) and value.startswith("['") and value.endswith("']"):
        value = ast.literal_eval(value)  # the same, as pandas writes it
    # Tensors in a list are separate items even if their shapes agree, unless they are a video's frames.
    if isinstance(value, list) and (modality == "video" or not any(isinstance(v, Tensor) for v in value)):
        value = tensors.pack(value)
    if isinstance(value, Tensor) and value.shape[:1] == (0,):
        return []
    if isinstance(value, Tensor) and len(value.shape) == {"image": 4, "audio": 3, "video": 5}[modality]:
        value = tensors.unbind(value)
    if not isinstance(value, list) or _is_array_with_rate(value):
        value = [value]
    return [one_item(item, modality) for item in value]


def embeddings_in(value: Any, modality: Modality) -> list[Media | None]:
    """Encoder outputs: `[tokens, hidden]` for one item, or a list or stack of those."""
    if not isinstance(value, list) or not all(isinstance(item, Tensor) and item.shape[1:] for item in value):
        value = tensors.pack(value)
    if isinstance(value, Tensor):
        value = tensors.unbind(value) if len(value.shape) == 3 or value.shape[:1] == (0,) else [value]
    media = Media(modality, is_embedding=True)
    items = value if isinstance(value, list) else [value]
    return [None if item is None else with_content(media, tensors.as_embedding(item)) for item in items]


def one_item(value: Any, modality: Modality) -> Media | None:
    rate = None
    if isinstance(value, dict):
        if value and not any(key in value for key in _ITEM_KEYS):
            raise RowError("read", f"the {modality} has the keys {list(value)}, and none of {_ITEM_KEYS}.")
        value, rate = _first(value, _ITEM_KEYS), _first(value, _RATE_KEYS)
    elif _is_array_with_rate(value):
        value, rate = value
        if isinstance(rate, dict):
            rate = _rate_of_frames(value, rate)
    value = tensors.pack(value)
    if value is None or value == "":
        return None
    if isinstance(value, bytes):
        return with_content(Media(modality), value)
    if isinstance(value, str) and value[:5].lower() == "data:":
        return with_content(Media(modality), _data_url(value, modality))
    if isinstance(value, str) and is_bare_base64(value):
        return with_content(Media(modality), _from_base64(value, modality))
    if isinstance(value, str):
        return Media(modality, location=value)
    if not isinstance(value, Tensor):
        found = type(value).__name__
        raise RowError("read", f"expected the {modality} as bytes, a path, a URL or an array; found {found}.")
    if rate is not None and not (isinstance(rate, int | float) and 0 < rate < 1e7):
        raise RowError("read", f"the {modality} has the rate {rate!r}; expected a positive number.")
    return with_content(Media(modality, rate=None if rate is None else float(rate)), value)


def is_bare_base64(text: str) -> bool:
    """Whether the text is a file in base64. A path is shorter, or starts otherwise, or has a dot in it."""
    return bool((len(text) > _MAX_PATH_CHARS or _BASE64_START.match(text)) and _BASE64.fullmatch(text))


def _first(fields: dict[str, Any], keys: tuple[str, ...]) -> Any:
    return next((fields[key] for key in keys if fields.get(key) is not None), None)


def _is_array_with_rate(value: Any) -> bool:
    """vLLM's `(samples, rate)` and `(frames, metadata)`."""
    if not isinstance(value, list) or len(value) != 2 or not isinstance(value[0], Tensor | list):
        return False
    return isinstance(value[1], int | float) or (
        isinstance(value[1], dict) and not any(key in value[1] for key in _ITEM_KEYS)
    )


def _rate_of_frames(frames: Tensor | list[Any], metadata: dict[str, Any]) -> float | None:
    """vLLM's metadata describe the whole video, of which the frames may be an even sample."""
    if not metadata.get("fps"):
        return None
    count = frames.shape[0] if isinstance(frames, Tensor) else len(frames)
    return metadata["fps"] * count / (metadata.get("total_num_frames") or count)


def _data_url(url: str, modality: Modality) -> bytes:
    header, _, payload = url.partition(",")
    header = header.lower()
    if modality == "video" and header.startswith(("data:image/png", "data:image/jpeg", "data:video/jpeg")):
        raise RowError("read", "a video is given as still images; give a video file or an array of frames.")
    data = unquote_to_bytes(payload)
    return _from_base64(data, modality) if header.endswith(";base64") else data


def _from_base64(text: str | bytes, modality: Modality) -> bytes:
    try:
        return base64.b64decode(text)
    except ValueError as error:
        raise RowError("read", f"the {modality}'s data is not base64: {error}.") from None

"""Media as files that any server reads. Those in a common format are sent as they are."""

import base64
import io
import threading
import wave
from contextlib import nullcontext
from typing import Any

from PIL import Image

from omni_batch.config import Limits
from omni_batch.errors import RowError
from omni_batch.media.decode import check_pixels, content_of, decode_audio, upright_image
from omni_batch.records import Media

_EXIF_ORIENTATION = 274
_SPEECH_RATE = 16_000  # for an array that names no rate
_AUDIO_STARTS = {b"RIFF": "wav", b"ID3": "mp3", b"\xff\xfb": "mp3", b"fLaC": "flac", b"OggS": "ogg"}
_PDFIUM = threading.Lock()  # which is not thread-safe


def content_part(media: Media, limits: Limits) -> dict[str, Any]:
    if media.is_embedding:
        raise RowError("validate", f"a server takes no stored encoder output in place of {media.modality}.")
    if media.modality == "audio":
        kind, content = audio_file(media, limits, ("wav", "mp3"))
        return {"type": "input_audio", "input_audio": {"data": _base64(content), "format": kind}}
    kind, content = _image_file(media, limits) if media.modality == "image" else _video_file(media)
    key = f"{media.modality}_url"
    return {"type": key, key: {"url": f"data:{media.modality}/{kind};base64,{_base64(content)}"}}


def audio_file(media: Media, limits: Limits, kinds: tuple[str, ...]) -> tuple[str, bytes]:
    """The format, which is one of `kinds`, and the file."""
    if isinstance(media.content, bytes) and not media.excerpt:
        for start, kind in _AUDIO_STARTS.items():
            if kind in kinds and media.content.startswith(start):
                return kind, media.content
    has_rate = isinstance(media.content, bytes) or media.rate
    samples, rate = decode_audio(media, None if has_rate else _SPEECH_RATE, limits)
    file = io.BytesIO()
    with wave.open(file, "wb") as sound:
        sound.setparams((1, 2, round(rate), len(samples), "NONE", ""))
        sound.writeframes((samples.clip(-1, 1) * 32767).round().astype("<i2").tobytes())
    return "wav", file.getvalue()


def _image_file(media: Media, limits: Limits) -> tuple[str, bytes]:
    with content_of(media) as content:
        if isinstance(content, bytes) and not media.excerpt:
            Image.MAX_IMAGE_PIXELS = limits.max_pixels
            image: Any = Image.open(io.BytesIO(content))
            check_pixels(image.width, image.height, limits)
            # Servers differ in what they make of anything else. A PNG's own `getexif` would decode it.
            is_plain = image.mode in ("RGB", "L") and not getattr(image, "is_animated", False)
            is_upright = Image.Image.getexif(image).get(_EXIF_ORIENTATION, 1) == 1
            if image.format in ("JPEG", "PNG", "WEBP") and is_plain and is_upright:
                return image.format.lower(), content
    with _PDFIUM if media.excerpt else nullcontext():
        image = upright_image(media, limits).convert("RGBA")
    file, white = io.BytesIO(), Image.new("RGB", image.size, "white")
    white.paste(image, mask=image)
    white.save(file, "PNG", compress_level=1)
    return "png", file.getvalue()


def _video_file(media: Media) -> tuple[str, bytes]:
    if not isinstance(media.content, bytes) or media.excerpt:
        raise RowError("validate", "a server takes a video as a whole file, and not as frames.")
    return "mp4", media.content


def _base64(content: bytes) -> str:
    return base64.b64encode(content).decode()

"""Media, small enough to embed in the page."""

import base64
import io
import threading
import time
import warnings
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np
from PIL import Image, ImageOps

from omni_batch.arrow.tensors import to_numpy
from omni_batch.config import Limits
from omni_batch.errors import RowError, RunError
from omni_batch.io.budget import Account, Budget
from omni_batch.media.decode import image_of_array, open_container
from omni_batch.media.fetch import Fetcher
from omni_batch.media.reservation import NoRoom, Reservation
from omni_batch.pipeline.read import source_fetcher
from omni_batch.plan import Plan
from omni_batch.records import Media, Tensor

THUMBNAIL_PIXELS = 224
MAX_AUDIO_BYTES = 400 << 10
# For all items together. A slow server must not hold up a job that is finished.
FETCH_DEADLINE_S = 3
_LIMITS = {"max_pixels": 50_000_000, "max_media_bytes": 32 << 20, "fetch_timeout_s": FETCH_DEADLINE_S}
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "PPM", "JPEG2000")


@dataclass(frozen=True)
class Preview:
    """With neither data URL, only the label is shown."""

    label: str
    image: str | None = None
    audio: str | None = None


def previews(plan: Plan, items: Sequence[Media]) -> list[Preview]:
    job = plan.job
    limits = job.limits.model_copy(update={k: min(v, getattr(job.limits, k)) for k, v in _LIMITS.items()})
    fetcher = source_fetcher(replace(plan, job=job.model_copy(update={"limits": limits})))
    return [_preview(media, limits) for media in _fetched(fetcher, Budget(job.run).in_flight, items)]


def _fetched(fetcher: Fetcher, account: Account, items: Sequence[Media]) -> list[Media]:
    """An item that comes too late, or finds no room in the account, stays without content."""
    found: dict[Media, Media] = {}

    def fetch(media: Media) -> None:
        with suppress(RowError, RunError, NoRoom):
            found[media] = Reservation(fetcher.fetch, account).fetch(media)

    # Daemons, unlike a pool's threads, are not waited for at exit.
    absent = {media for media in items if media.content is None}
    threads = [threading.Thread(target=fetch, args=(media,), daemon=True) for media in absent]
    deadline = time.monotonic() + FETCH_DEADLINE_S
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join(max(deadline - time.monotonic(), 0))
    return [found.get(media, media) if media.content is None else media for media in items]


def _preview(media: Media, limits: Limits) -> Preview:
    content, label = media.content, media.modality
    if media.is_embedding:
        return Preview(f"{label} embedding")
    if label == "audio":
        if isinstance(content, bytes) and 0 < len(content) <= MAX_AUDIO_BYTES:
            return Preview(label, audio=_data_url("audio/wav", content))  # browsers go by the bytes
        return Preview(label)
    # Decoders raise anything at all on bad bytes, and the row's own error says what is wrong with them.
    with suppress(Exception), warnings.catch_warnings(action="ignore"):
        if content is not None:
            return Preview(label, image=_data_url("image/jpeg", _jpeg(_picture(label, content, limits))))
    return Preview(label)


def _picture(modality: str, content: bytes | Tensor, limits: Limits) -> Image.Image:
    """Not `decode_image`, which imports vLLM and decodes at full size."""
    if isinstance(content, Tensor):
        pixels = to_numpy(content)
        return image_of_array(pixels[0] if modality == "video" else pixels, limits)
    if modality == "video":
        with open_container(content, limits) as container:
            stream = container.streams.video[0]
            _check_size(stream.cctx.width * stream.cctx.height, limits)
            return next(container.decode(stream)).to_image()
    image = Image.open(io.BytesIO(content), formats=_FORMATS)
    image.draft(None, (THUMBNAIL_PIXELS, THUMBNAIL_PIXELS))
    _check_size(image.width * image.height, limits)
    image.load()
    with suppress(Exception):  # broken EXIF does not spoil sound pixels
        ImageOps.exif_transpose(image, in_place=True)
    return image_of_array(np.asarray(image), limits) if image.mode[0] in "IF" else image


def _check_size(pixels: int, limits: Limits) -> None:
    if pixels > limits.max_pixels:
        raise ValueError("too large for a thumbnail")


def _jpeg(image: Image.Image) -> bytes:
    image = image.convert("RGBA") if image.mode != "RGB" or image.has_transparency_data else image
    image.thumbnail((THUMBNAIL_PIXELS, THUMBNAIL_PIXELS))
    white = Image.new("RGB", image.size, "white")
    white.paste(image, mask=image if image.mode == "RGBA" else None)
    file = io.BytesIO()
    white.save(file, "JPEG", quality=80)
    return file.getvalue()


def _data_url(kind: str, content: bytes) -> str:
    return f"data:{kind};base64,{base64.b64encode(content).decode()}"

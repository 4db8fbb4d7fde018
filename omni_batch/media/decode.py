"""Bytes and arrays to pixels and samples."""

import contextlib
import io
import itertools
from collections.abc import Callable, Iterable, Iterator

import av
import numpy as np
from PIL import Image, ImageFile, ImageOps, UnidentifiedImageError

from omni_batch.arrow.tensors import to_numpy
from omni_batch.config.schema import Limits
from omni_batch.errors import RowError
from omni_batch.media.excerpts import (
    Source,
    audio_frames,
    duration_s,
    opened,
    page_count,
    page_frames,
    page_image,
)
from omni_batch.records import Media, Tensor
from omni_batch.secrets import printable

_MAX_CHANNELS = 32

# Called with the number of bytes about to be decoded. It may wait for memory, or raise.
Reserve = Callable[[int], None]


def unlimited(num_bytes: int) -> None:
    pass


def decode_image(media: Media, limits: Limits, reserve: Reserve = unlimited) -> Image.Image:
    """Upright RGB pixels, composited on white, with no EXIF that could rotate them again."""
    from vllm.multimodal.image import convert_image_mode, open_image

    from omni_batch.media.shared_image import SharedImage

    image = upright_image(media, limits, reserve, open_image)
    with content_of(media):
        return SharedImage(convert_image_mode(image, "RGB"))


def upright_image(
    media: Media,
    limits: Limits,
    reserve: Reserve = unlimited,
    open_image: Callable[..., Image.Image] = Image.open,
) -> Image.Image:
    """With eight bits a channel. It needs no vLLM."""

    def check_size(width: int, height: int) -> None:
        check_pixels(width, height, limits)
        reserve(4 * width * height)

    with content_of(media) as content:
        if isinstance(content, Tensor):
            image = image_of_array(to_numpy(content), limits)
        else:
            # Both are global, and other libraries change them.
            Image.MAX_IMAGE_PIXELS = limits.max_pixels
            ImageFile.LOAD_TRUNCATED_IMAGES = False
            if media.excerpt:
                image = page_image(media.excerpt.path or content, media.excerpt, check_size)
            else:
                image = open_image(io.BytesIO(content))
                check_size(*image.size)
                if (pages := len(page_frames(image))) > 1:
                    raise ValueError(f"it has {pages} pages, and an image is one. Split it by pages")
            image.load()
            with contextlib.suppress(Exception):  # broken EXIF does not spoil sound pixels
                ImageOps.exif_transpose(image, in_place=True)
            if image.mode == "F":
                image = Image.fromarray(to_uint8(np.asarray(image)))
            elif image.mode.startswith("I"):  # Pillow would clip these at 255
                image = Image.fromarray(to_uint8(np.asarray(image).clip(0, 65535).astype(np.uint16)))
        if image.mode == "RGB" and image.has_transparency_data:
            image = image.convert("RGBA")
        return image


def decode_audio(
    media: Media, rate: int | None, limits: Limits, reserve: Reserve = unlimited
) -> tuple[np.ndarray, float]:
    """Mono float32 samples and their rate. With a `rate` of None, the clip is not resampled."""
    with content_of(media) as content:
        if isinstance(content, Tensor):
            return _excerpt_of(*_audio_of_array(to_numpy(content), media.rate, rate, limits), 0, media)
        # Not vLLM's loader: where it falls back on PyAV, integer samples stay unscaled and interleaved.
        with _open_sound(media, content, limits) as container:
            stream = container.streams.audio[0]
            rate = rate or stream.cctx.rate
            if excerpt := media.excerpt:
                reserve(int(4 * rate * (excerpt.stop - excerpt.start)))
                begins_s, frames = audio_frames(container, excerpt)
                return _excerpt_of(_mono(frames, rate, limits), rate, begins_s, media)
            reserve(4 * rate * (container.duration or 0) // av.time_base)
            return _mono(container.decode(stream), rate, limits), rate


def length_of(media: Media, limits: Limits) -> float:
    """An image's pages, or a recording's seconds."""
    with content_of(media) as content:
        if isinstance(content, Tensor):
            if media.modality == "image":
                return 1
            samples, rate = _audio_of_array(to_numpy(content), media.rate, None, limits)
            return len(samples) / rate
        if media.modality == "image":
            Image.MAX_IMAGE_PIXELS = limits.max_pixels
            return page_count((media.excerpt and media.excerpt.path) or content)
        with _open_sound(media, content, limits) as container:
            check_duration(seconds := duration_s(container), limits)
            return seconds


@contextlib.contextmanager
def _open_sound(media: Media, content: bytes, limits: Limits) -> Iterator[av.container.InputContainer]:
    with open_container((media.excerpt and media.excerpt.path) or content, limits) as container:
        if not container.streams.audio:
            raise ValueError("it has no sound track")
        yield container


def _excerpt_of(samples: np.ndarray, rate: float, begins_s: float, media: Media) -> tuple[np.ndarray, float]:
    if media.excerpt is None:
        return samples, rate
    start, stop = (
        max(round((time - begins_s) * rate), 0) for time in (media.excerpt.start, media.excerpt.stop)
    )
    return samples[start:stop], rate


@contextlib.contextmanager
def content_of(media: Media) -> Iterator[bytes | Tensor]:
    """Whatever a decoder raises on untrusted bytes is that row's error."""
    assert media.content is not None
    name = f"the {media.modality} {printable(media.location or '')}".rstrip()
    if media.content == b"" and not (media.excerpt and media.excerpt.path):
        raise RowError("decode", f"{name} is empty.")
    try:
        yield media.content
    except ImportError:
        raise
    except Image.DecompressionBombError:
        raise RowError("decode", f"cannot decode {name}: it declares more than limits.max_pixels.") from None
    except (UnidentifiedImageError, av.FFmpegError) as error:
        start = media.content[:16] if isinstance(media.content, bytes) else b""
        cause = error.strerror or "unknown format"
        raise RowError("decode", f"cannot decode {name}, which starts with {start!r}: {cause}.") from None
    except Exception as error:
        cause = str(error).rstrip(".") or type(error).__name__
        raise RowError("decode", f"cannot decode {name}: {cause}.") from None


def check_pixels(width: int, height: int, limits: Limits) -> None:
    if width * height > limits.max_pixels:
        raise ValueError(f"{width}x{height} is more than limits.max_pixels ({limits.max_pixels})")


def check_duration(seconds: float, limits: Limits) -> None:
    if seconds > limits.max_duration_s:
        raise ValueError(f"{seconds:.1f} s is longer than limits.max_duration_s ({limits.max_duration_s:g})")


@contextlib.contextmanager
def open_container(source: Source, limits: Limits) -> Iterator[av.container.InputContainer]:
    # A playlist is a media file too, and FFmpeg would open the files and URLs that it lists.
    options = {"protocol_whitelist": "none"}
    with (
        opened(source) as file,
        av.open(file, "r", container_options=options) as container,
    ):
        check_duration((container.duration or 0) / av.time_base, limits)
        yield container


def to_uint8(pixels: np.ndarray) -> np.ndarray:
    if pixels.dtype == np.uint8:
        return pixels
    if not np.isfinite(pixels).all() or pixels.min() < 0:
        raise ValueError("its pixels are negative or not finite; give them unnormalised")
    brightest = pixels.max()
    if pixels.dtype.kind in "fb" and brightest <= 1:
        white = 1
    else:
        white = 65535 if pixels.dtype == np.uint16 or brightest > 255 else 255
    return (pixels.astype(np.float32) * (255 / white)).round().clip(0, 255).astype(np.uint8)


def _channels_last(pixels: np.ndarray) -> np.ndarray:
    if pixels.shape[-1] > 4 and pixels.shape[-3] <= 4:
        pixels = np.moveaxis(pixels, -3, -1)
    if pixels.shape[-1] > 4:
        raise ValueError(f"an array of shape {list(pixels.shape)} has no axis of colour channels")
    return pixels


def image_of_array(pixels: np.ndarray, limits: Limits) -> Image.Image:
    if pixels.ndim not in (2, 3) or not pixels.size:
        raise ValueError(f"expected an array of [height, width, channels], found {list(pixels.shape)}")
    pixels = _channels_last(np.atleast_3d(pixels))
    check_pixels(pixels.shape[1], pixels.shape[0], limits)
    return Image.fromarray(to_uint8(pixels[..., 0] if pixels.shape[-1] == 1 else pixels))


def _mono(frames: Iterable[av.AudioFrame], rate: int, limits: Limits) -> np.ndarray:
    # Channels are averaged here, because FFmpeg's own mix of stereo is 3 dB louder and can clip.
    resampler = av.AudioResampler(format="flt", rate=rate)
    chunks, count = [], 0
    for frame in itertools.chain(frames, [None]):  # None flushes the resampler
        for part in resampler.resample(frame):
            chunks.append(part.to_ndarray().reshape(part.samples, -1).mean(axis=1))
            count += part.samples
        check_duration(count / rate, limits)  # the header may have understated it
    if not count:
        raise ValueError("it has no samples")
    samples = np.concatenate(chunks)
    if not np.isfinite(samples).all():
        raise ValueError("its samples hold NaN or infinity")
    return samples


def _audio_of_array(
    samples: np.ndarray, own_rate: float | None, rate: int | None, limits: Limits
) -> tuple[np.ndarray, float]:
    own_rate = own_rate or rate  # as in vLLM, a bare array is taken to be at the model's rate
    if own_rate is None:
        raise ValueError("an array needs its rate: give {array, sampling_rate}")
    if samples.ndim == 1:
        samples = samples[None]
    if samples.ndim != 2 or not 0 < min(samples.shape) <= _MAX_CHANNELS:
        raise ValueError(
            f"expected an array of [samples] or [channels, samples], found {list(samples.shape)}"
        )
    check_duration(max(samples.shape) / own_rate, limits)
    mono = samples.mean(axis=int(np.argmin(samples.shape)), dtype=np.float32)
    if samples.dtype.kind in "iu":
        # Lists of 16-bit samples come out of JSON and Python as wider integers.
        is_widened = samples.itemsize > 2 and np.abs(mono).max() <= 1 << 15
        half_range = 1 << (15 if is_widened else min(samples.itemsize, 4) * 8 - 1)
        mono = mono / half_range - int(samples.dtype.kind == "u")
    frame = av.AudioFrame.from_ndarray(mono[None], format="flt", layout="mono")
    frame.sample_rate = round(own_rate)
    rate = rate or frame.sample_rate
    return _mono([frame], rate, limits), rate

"""Some pages of a document, or some seconds of a recording, decoded without the rest."""

import io
import itertools
import math
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import IO, Any

import av
from PIL import Image, ImageOps, ImageSequence

from omni_batch.records import Excerpt

_POINTS_AN_INCH = 72
_TIFF_SUBFILE_TYPE = 254  # its lowest bit marks a smaller copy of another page
# Decoders need some packets before they give the right samples.
_PREROLL_S = 0.5

Source = bytes | str  # the file's content, or its path


def opened(source: Source) -> IO[bytes]:
    """Parsers get a file and never a path, which they might resolve or take for a URL."""
    return open(source, "rb") if isinstance(source, str) else io.BytesIO(source)


def page_count(source: Source) -> int:
    if _is_pdf(source):
        with _open_pdf(source) as document:
            return len(document)
    with opened(source) as file, Image.open(file) as image:
        return len(page_frames(image))


def page_image(source: Source, excerpt: Excerpt, check_size: Callable[[int, int], None]) -> Image.Image:
    """`check_size` is called with the width and height before anything is decoded."""
    number = int(excerpt.start)
    if not _is_pdf(source):
        with opened(source) as file:
            image = Image.open(file)
            image.seek(page_frames(image)[number])
            check_size(*image.size)
            image.load()
            with suppress(Exception):  # broken EXIF does not spoil sound pixels
                ImageOps.exif_transpose(image, in_place=True)
        return image
    with _open_pdf(source) as document:
        document.init_forms()  # so that filled-in fields are drawn
        page, scale = document[number], excerpt.dpi / _POINTS_AN_INCH
        check_size(*(math.ceil(side * scale) for side in page.get_size()))
        return page.render(scale=scale, rev_byteorder=True).to_pil().convert("RGB")


def page_frames(image: Any) -> list[int]:
    """The frames that are pages. Only a TIFF has several."""
    if image.format != "TIFF":
        if image.format in ("GIF", "PNG", "WEBP", "AVIF") and image.is_animated:
            raise ValueError("it is an animation, and an image is one frame. Give it as a video")
        return [0]
    kinds = [page.getexif().get(_TIFF_SUBFILE_TYPE, 0) for page in ImageSequence.Iterator(image)]
    image.seek(0)
    return [frame for frame, kind in enumerate(kinds) if not kind & 1] or [0]


def duration_s(container: av.container.InputContainer) -> float:
    """From the packets, since a header may have no duration, or an estimated one."""
    stream = container.streams.audio[0]
    ends = (
        packet.pts + (packet.duration or 0) for packet in container.demux(stream) if packet.pts is not None
    )
    return float((max(ends, default=0) - (stream.start_time or 0)) * (stream.time_base or 0))


def audio_frames(container: av.container.InputContainer, excerpt: Excerpt) -> tuple[float, Iterator[Any]]:
    """Frames that cover the excerpt, and the time at which the first begins."""
    stream = container.streams.audio[0]
    assert stream.time_base is not None
    origin = stream.start_time or 0
    if excerpt.start > _PREROLL_S:
        container.seek(origin + int((excerpt.start - _PREROLL_S) / stream.time_base), stream=stream)

    def time_of(frame: Any) -> float:
        return float((frame.pts - origin) * stream.time_base)

    frames = itertools.takewhile(lambda frame: time_of(frame) < excerpt.stop, container.decode(stream))
    if (first := next(frames, None)) is None:
        return excerpt.start, iter(())
    return time_of(first), itertools.chain([first], frames)


def _is_pdf(source: Source) -> bool:
    with opened(source) as file:
        start = file.read(1024)
    return b"%PDF-" in start and not start.startswith((b"II", b"MM", b"\xff\xd8", b"\x89PNG"))


def _open_pdf(source: Source) -> Any:
    import pypdfium2

    try:
        return pypdfium2.PdfDocument(opened(source), autoclose=True)
    except pypdfium2.PdfiumError as error:
        if error.err_code in (pypdfium2.raw.FPDF_ERR_PASSWORD, pypdfium2.raw.FPDF_ERR_SECURITY):
            raise ValueError("it is encrypted") from None
        raise

"""A transcription's segments as an SRT or WebVTT file."""

import html
import posixpath
from collections.abc import Iterable
from typing import Any

Segment = dict[str, Any]

_SHORTEST_S = 0.1  # players drop a cue that ends as it begins


def joined(pieces: Iterable[list[Segment]]) -> list[Segment]:
    """Where pieces overlap, what the earlier one has said is left out of the later."""
    segments: list[Segment] = []
    for piece in pieces:
        said = segments[-1]["end"] if segments else 0
        segments += [
            each | {"start": max(each["start"], said)}
            for each in piece
            if each["start"] + each["end"] >= 2 * said
        ]
    return segments


def subtitle_text(segments: list[Segment], layout: str) -> str:
    cues = ["WEBVTT\n"] if layout == "vtt" else []
    for number, segment in enumerate(segments, 1):
        start, end = segment["start"], max(segment["end"], segment["start"] + _SHORTEST_S)
        times, text = f"{_clock(start)} --> {_clock(end)}", " ".join(segment["text"].split())
        if layout == "vtt":
            cues.append(f"{times}\n{html.escape(text, quote=False)}\n")
        else:  # SRT has no escapes. Players hide what looks like a tag or a style.
            plain = text.translate(str.maketrans("<>{}", "\u2039\u203a()"))
            cues.append(f"{number}\n{times.replace('.', ',')}\n{plain}\n")
    return "\n".join(cues)


def file_stem(name: Any, index: int) -> str:
    """The recording's path without its suffix, kept within the export's folder, or else the row's number."""
    parts = (
        [part for part in name.replace("\\", "/").split("/") if part.strip(".")]
        if isinstance(name, str)
        else []
    )
    is_usable = parts and all(len(part.encode()) < 200 and part.isprintable() for part in parts)
    return posixpath.splitext("/".join(parts))[0] if is_usable else f"{index:06}"


def _clock(seconds: float) -> str:
    milliseconds = round(seconds * 1000)
    minutes, milliseconds = divmod(milliseconds, 60_000)
    return f"{minutes // 60:02}:{minutes % 60:02}:{milliseconds / 1000:06.3f}"

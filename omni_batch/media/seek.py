"""Decoding a few frames of a video from the key frames before them, where vLLM's loader decodes them all."""

from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import av
import numpy as np

# In these a packet holds one frame and its timestamp, so sorting by timestamp gives the frame numbers.
_CODECS = ("h264", "hevc", "vp9", "av1")
_CONTAINERS = ("mov", "matroska")
# Seeking has overhead, so it pays only if it skips at least a quarter of the packets.
_MAX_SHARE_DECODED = 0.75
_MIN_GAP = 4
# H.273's codes for BT.709, unspecified, BT.601 and sRGB. OpenCV maps wider colours and HDR; PyAV does not.
_PRIMARIES, _TRANSFERS = (1, 2, 5, 6), (1, 2, 6, 13)

Open = Callable[[], AbstractContextManager[av.container.InputContainer]]


class CannotSeek(Exception):
    """Seeking would gain nothing, or might give other frames than decoding from the start."""


class _Packet(NamedTuple):
    pts: int
    is_key: bool


def read_by_seeking(open_video: Open, indices: Sequence[int], capture: Any) -> np.ndarray:
    """The frames with these ascending indices, as OpenCV's `capture` would give them. It is left rewound."""
    import cv2

    if not indices or indices[0] < 0 or len(indices) * _MIN_GAP > indices[-1]:
        raise CannotSeek
    frames = _sought(open_video, sorted({0, *indices}))
    try:
        first = _pixels(next(frames))
        # OpenCV has an FFmpeg of its own, whose colours or rotation may differ from PyAV's.
        _, theirs = capture.read()
        capture.set(cv2.CAP_PROP_POS_FRAMES, 0)
        if not np.array_equal(first, theirs):
            raise CannotSeek
        video = np.empty((len(indices), *first.shape), np.uint8)
        for index, place in zip(indices, video, strict=True):
            pixels = _pixels(next(frames)) if index else first
            if pixels.shape != first.shape:
                raise CannotSeek
            cv2.cvtColor(pixels, cv2.COLOR_BGR2RGB, place)
        return video
    except av.FFmpegError:
        raise CannotSeek from None
    finally:
        frames.close()


def _sought(open_video: Open, indices: Sequence[int]) -> Generator[av.VideoFrame]:
    with open_video() as container:
        packets = _listed(container)
    shown = sorted(range(len(packets)), key=lambda place: packets[place].pts)
    if indices[-1] >= len(shown) or shown[0] != 0:
        raise CannotSeek
    wanted = [shown[index] for index in indices]
    runs = _runs(packets, wanted)
    if sum(map(len, runs)) > _MAX_SHARE_DECODED * indices[-1]:
        raise CannotSeek
    with open_video() as container:
        frames = _decoded(container, runs, set(wanted))
        for place in wanted:
            frame = next((frame for frame in frames if frame.pts == packets[place].pts), None)
            if frame is None:
                raise CannotSeek
            yield frame


def _listed(container: av.container.InputContainer) -> list[_Packet]:
    codec = container.streams.video[0].codec_context.codec.canonical_name
    is_known = codec in _CODECS and container.format.name.startswith(_CONTAINERS)
    if not is_known or len(container.streams.video) > 1:
        raise CannotSeek
    packets = []
    for packet in _packets(container):
        if packet.pts is None or packet.is_discard or packet.is_corrupt:  # an edit list discards
            raise CannotSeek
        packets.append(_Packet(packet.pts, packet.is_keyframe))
    if not packets or not packets[0].is_key or len({packet.pts for packet in packets}) < len(packets):
        raise CannotSeek
    return packets


def _packets(container: av.container.InputContainer) -> Iterator[av.Packet]:
    return (packet for packet in container.demux(video=0) if packet.size)


def _runs(packets: list[_Packet], wanted: list[int]) -> list[range]:
    """The stretches of packets to decode, each from a key frame."""
    runs: list[range] = []
    for place in sorted(wanted):
        start = place
        # In an open group of pictures, a frame that is shown before its key frame needs the group before.
        while not packets[start].is_key or packets[start].pts > packets[place].pts:
            start -= 1
        while runs and start <= runs[-1].stop:
            start = min(start, runs.pop().start)
        runs.append(range(start, place + 1))
    return runs


def _decoded(container: av.container.InputContainer, runs: list[range], wanted: set[int]) -> Iterator[Any]:
    decoder = container.streams.video[0].codec_context
    decoder.thread_count = 1  # each render process has one core
    unwanted: Any = "NONREF" if _can_skip_unreferenced(decoder) else "DEFAULT"
    packets = enumerate(_packets(container))
    for run in runs:
        for place, packet in packets:
            if place == run.start:
                decoder.flush_buffers()
                key_pts = packet.pts
            if place in run:
                decoder.skip_frame = "DEFAULT" if place in wanted or packet.is_keyframe else unwanted
                is_last = place == run[-1]
                for frame in decoder.decode(packet) + (decoder.decode(None) if is_last else []):
                    # Intra refresh has key frames that are only part of a picture.
                    is_partial = frame.pts == key_pts and frame.pict_type != av.video.frame.PictureType.I
                    if frame.is_corrupt or frame.interlaced_frame or is_partial:
                        raise CannotSeek
                    yield frame
                if is_last:
                    break
            elif packet.is_keyframe and decoder.name in ("h264", "hevc"):
                decoder.flush_buffers()
                decoder.skip_frame = "ALL"  # it may bring parameters that later frames need
                decoder.decode(packet)


def _can_skip_unreferenced(decoder: Any) -> bool:
    """In HEVC, a frame that is marked as unreferenced may still be used by a higher temporal layer."""
    header = decoder.extradata or b""
    has_one_layer = len(header) > 21 and header[0] == 1 and header[21] >> 3 & 7 == 1
    return decoder.name == "h264" or (decoder.name == "hevc" and has_one_layer)


def _pixels(frame: av.VideoFrame) -> np.ndarray:
    """Upright BGR, converted as OpenCV does it."""
    if frame.color_primaries not in _PRIMARIES or frame.color_trc not in _TRANSFERS or frame.rotation % 90:
        raise CannotSeek
    pixels = frame.reformat(format="bgr24", interpolation="BICUBIC", threads=1).to_ndarray()
    return np.rot90(pixels, frame.rotation // 90)

"""Small videos in which every frame differs from the others."""

import io
import os
from fractions import Fraction

import av
import numpy as np

ENCODERS = {
    "h264": ("libx264", {"x264-params": "keyint=12:scenecut=0:b-adapt=0:bframes=3"}),
    "h264, open": ("libx264", {"x264-params": "keyint=12:scenecut=0:b-adapt=0:bframes=3:open-gop=1"}),
    "h264, intra refresh": ("libx264", {"x264-params": "keyint=12:intra-refresh=1"}),
    "h264, interlaced": ("libx264", {"x264-params": "keyint=12:interlaced=1"}),
    "hevc": ("libx265", {"x265-params": "keyint=12:b-adapt=0:open-gop=0:log-level=none"}),
    "hevc, open": ("libx265", {"x265-params": "keyint=12:b-adapt=0:open-gop=1:log-level=none"}),
    "hevc, layers": ("libx265", {"x265-params": "keyint=12:b-adapt=0:temporal-layers=3:log-level=none"}),
    "vp9": ("libvpx-vp9", {"g": "12", "cpu-used": "5"}),
    "av1": ("libsvtav1", {"g": "12", "preset": "12"}),
    "mpeg4": ("mpeg4", {"g": "12"}),
}


def clip(kind, format="mp4", count=200, uneven=False, rotation=0, size=(96, 64), pixels="yuv420p", **colours):
    rng, file = np.random.default_rng(0), io.BytesIO()
    codec, options = ENCODERS[kind]
    scene = rng.integers(0, 256, (size[1] // 4 + 1, (size[0] + count) // 4 + 1, 3), np.uint8)
    scene = scene.repeat(4, 0).repeat(4, 1)
    times = np.cumsum(rng.integers(1, 4, count)) if uneven else np.arange(count)
    with av.open(file, "w", format=format) as container:
        stream = container.add_stream(codec, 25, options, width=size[0], height=size[1], pix_fmt=pixels)
        for name, value in colours.items():
            setattr(stream.codec_context, name, value)
        if rotation:
            stream.set_display_rotation(rotation)
        for index, time in enumerate(times - times[0]):
            frame = av.VideoFrame.from_ndarray(
                scene[: size[1], index : index + size[0]].copy(), format="rgb24"
            )
            frame.pts, frame.time_base = int(time), Fraction(1, 25)
            container.mux(stream.encode(frame))
        container.mux(stream.encode(None))
    # As root, SVT-AV1 leaves this thread real-time, and its children would starve every other test.
    os.sched_setscheduler(0, os.SCHED_OTHER, os.sched_param(0))
    return file.getvalue()

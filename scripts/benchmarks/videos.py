"""One-minute 720p H.264 clips. Encoding each would take longer than the benchmark, so they share scenes."""

import io
import random
from collections.abc import Callable
from fractions import Fraction
from functools import cache

import av
import numpy as np
from PIL import Image

WIDTH, HEIGHT, FPS, SCENE_FRAMES, SCENES = 1280, 720, 30, 90, 20

Photograph = Callable[[random.Random, int, int], bytes]


def one_minute(rng: random.Random, photograph: Photograph) -> bytes:
    """A short scene of its own shifts the others, so that two clips are seldom sampled at the same frame."""
    scenes = [_scene(rng, photograph, rng.randint(3, 30)), *rng.sample(_shared_scenes(photograph), SCENES)]
    file, frames, stream = io.BytesIO(), 0, None
    with av.open(file, "w", format="mp4") as clip:
        for scene in scenes:
            with av.open(io.BytesIO(scene)) as source:
                video = source.streams.video[0]
                stream = stream or clip.add_stream_from_template(video)
                shift = int(Fraction(frames, FPS) / video.time_base)
                for packet in filter(lambda each: each.size, source.demux(video)):
                    packet.pts, packet.dts, packet.stream = packet.pts + shift, packet.dts + shift, stream
                    clip.mux(packet)
                frames += video.frames
    return file.getvalue()


@cache
def _shared_scenes(photograph: Photograph) -> list[bytes]:
    return [_scene(random.Random(seed), photograph, SCENE_FRAMES) for seed in range(SCENES)]


def _scene(rng: random.Random, photograph: Photograph, frames: int) -> bytes:
    """A pan across a photograph, with one key frame."""
    pixels = np.asarray(
        Image.open(io.BytesIO(photograph(rng, WIDTH + 3 * SCENE_FRAMES, HEIGHT + SCENE_FRAMES)))
    )
    file = io.BytesIO()
    with av.open(file, "w", format="mp4") as scene:
        stream = scene.add_stream("libx264", FPS, {"preset": "veryfast"}, width=WIDTH, height=HEIGHT)
        for step in range(frames):
            view = np.ascontiguousarray(pixels[step : step + HEIGHT, 3 * step : 3 * step + WIDTH])
            scene.mux(stream.encode(av.VideoFrame.from_ndarray(view, "rgb24")))
        scene.mux(stream.encode())
    return file.getvalue()

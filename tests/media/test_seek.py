"""Against vLLM's loader, which decodes every frame."""

import random
from functools import cache

import numpy as np
import pytest

from omni_batch.config.schema import Limits
from omni_batch.media import seek, video
from omni_batch.media.video import decode_video
from omni_batch.records import Media
from tests.media import clips

clip = cache(clips.clip)
SOUGHT = ["h264", "h264, open", "hevc", "hevc, open", "hevc, layers", "vp9", "av1"]


@pytest.fixture(params=["cpu", pytest.param("release", marks=pytest.mark.release)])
def compare(monkeypatch):
    """Asserts that ours equal vLLM's, and returns whether ours were found by seeking."""
    from vllm.multimodal.media import ImageMediaIO, VideoMediaIO

    def compare(content, **options):
        def watched(*arguments):
            sought.append(seek.read_by_seeking(*arguments))
            return sought[-1]

        sought = []
        monkeypatch.setattr(video, "read_by_seeking", watched)
        frames, metadata = decode_video(Media("video", content), Limits(), **options)
        expected, expected_metadata = VideoMediaIO(ImageMediaIO(), **options).load_bytes(content).media
        np.testing.assert_equal(metadata, expected_metadata)
        assert np.array_equal(frames, expected)
        return bool(sought)

    return compare


@pytest.mark.parametrize("layout", [{}, {"uneven": True}, {"format": "matroska"}, {"rotation": 90}])
@pytest.mark.parametrize("kind", SOUGHT)
def test_sparse_frames_are_sought(compare, kind, layout):
    assert all(compare(clip(kind, **layout), num_frames=count) for count in range(2, 9))
    assert not compare(clip(kind, **layout), num_frames=100)


@pytest.mark.parametrize(
    ("kind", "options", "is_sought"),
    [
        ("h264", {"rotation": 180}, True),
        ("h264", {"rotation": -90}, True),
        ("h264", {"pixels": "yuv420p10le"}, True),
        ("h264", {"pixels": "yuv444p"}, True),
        ("h264", {"color_range": 2}, True),
        ("h264", {"colorspace": 1, "color_primaries": 1, "color_trc": 1}, True),
        ("h264", {"colorspace": 1, "color_primaries": 1, "color_trc": 13}, True),
        ("h264", {"colorspace": 5, "color_primaries": 5, "color_trc": 6}, True),
        ("h264", {"colorspace": 6, "color_primaries": 6, "color_trc": 6}, True),
        ("vp9", {"size": (101, 71), "format": "webm"}, True),
        ("h264", {"colorspace": 9, "color_primaries": 9, "color_trc": 18}, False),
        ("h264", {"format": "mpegts"}, False),
        ("h264", {"format": "matroska", "uneven": True}, False),  # its header overstates the frames
        ("h264, intra refresh", {}, False),
        ("h264, interlaced", {}, False),
        ("mpeg4", {}, False),
    ],
)
def test_unusual_files(compare, kind, options, is_sought):
    assert compare(clip(kind, **options), num_frames=5) == is_sought


def test_every_sampler_that_a_model_picks(compare):
    from vllm.multimodal.video import VIDEO_LOADER_REGISTRY

    content = clip("h264, open", count=1500)
    backends = {"opencv", *VIDEO_LOADER_REGISTRY.processor2backend.values()}
    sought = {name for name in backends if compare(content, video_backend=name)}
    sought |= {name for name in backends if compare(content, video_backend=name, num_frames=8, fps=0.2)}
    assert sought >= {"opencv", "qwen2_vl", "qwen3_vl"}


@pytest.mark.parametrize("kind", SOUGHT)
def test_any_choice_of_frames(compare, monkeypatch, kind):
    from vllm.multimodal.video import VideoBackend

    rng = random.Random(0)
    for _ in range(15):
        indices = sorted([*rng.choices(range(200), k=4), rng.randrange(150, 200)])
        chosen = classmethod(lambda *_, indices=indices, **__: indices)
        monkeypatch.setattr(VideoBackend, "compute_frames_index_to_sample", chosen)
        assert compare(clip(kind))

"""Native video and interleaved media on a tiny random Qwen3-VL."""

import av
import numpy as np
import pytest
import torch
from transformers import AutoModelForImageTextToText, AutoProcessor

from omni_batch.doctor.models import save_tiny_qwen_vl
from tests.reference import assert_close, opened, photos

pytestmark = pytest.mark.release

FRAMES, FPS = 380, 25


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_tiny_qwen_vl(tmp_path_factory.mktemp("tiny-qwen-vl"))


@pytest.fixture(scope="module")
def video(tmp_path_factory):
    path = tmp_path_factory.mktemp("video") / "pan.mp4"
    photo = opened(photos()["astronaut"])
    with av.open(path, "w") as container:
        stream = container.add_stream("libx264", rate=FPS, width=64, height=64)
        for index in range(FRAMES):
            container.mux(stream.encode(av.VideoFrame.from_image(photo.crop((index, 100, index + 64, 164)))))
        container.mux(stream.encode())
    return path


def test_video_with_its_timing_matches_transformers(run_rows, model, video):
    job = {
        "model": {"name": model},
        "engine": {"max_num_batched_tokens": 128, "dtype": "float32"},
        "prompt": {
            "user": "<video> and <image>{{ ask }}",
            "images": "image",
            "video": "video",
            "video_frames": 8,
        },
        "sampling": {"temperature": 0, "max_tokens": 2},
        "embeddings": {"media": {"of": "encoder"}, "states": {}},
    }
    data = [{"video": video.read_bytes(), "image": photos()["cat"], "ask": ask} for ask in ("Why?", "How?")]

    rows = run_rows(job, data, output={"include": ["prompt_token_ids"]})

    indices = np.linspace(0, FRAMES - 1, 8).astype(int)
    with av.open(video) as container:
        frames = np.stack([frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)])[indices]
    processor = AutoProcessor.from_pretrained(model)
    reference = AutoModelForImageTextToText.from_pretrained(model, dtype=torch.float32).requires_grad_(False)
    for row in rows:
        parts = [{"type": "video"}, {"type": "text", "text": " and "}, {"type": "image"}]
        turn = [{"role": "user", "content": [*parts, {"type": "text", "text": row["ask"]}]}]
        inputs = processor(
            text=processor.apply_chat_template(turn),
            images=[opened(photos()["cat"])],
            videos=[frames],
            video_metadata=[{"fps": FPS, "total_num_frames": FRAMES, "frames_indices": indices.tolist()}],
            do_sample_frames=False,
            return_tensors="pt",
        )
        assert row["prompt_token_ids"] == inputs["input_ids"][0].tolist()
        assert "<14.1 seconds>" in processor.decode(row["prompt_token_ids"])
        assert_close(row["states"], reference.model(**inputs).last_hidden_state[0].mean(0))
        for vector, (pixels, grid) in zip(
            row["media"],
            [("pixel_values_videos", "video_grid_thw"), ("pixel_values", "image_grid_thw")],
            strict=True,
        ):
            features = reference.model.visual(inputs[pixels], inputs[grid])
            assert_close(vector, torch.cat([features.pooler_output, *features.deepstack_features], 1).mean(0))

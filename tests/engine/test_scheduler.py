"""Rows that share an image keep their prefix-cache hits while the encoder's cache is full."""

import numpy as np
import pytest
from PIL import Image

from omni_batch.doctor.models import save_tiny_qwen_vl
from tests.reference import encoded

pytestmark = pytest.mark.release

IMAGES, QUESTIONS, BLOCK = 5, 3, 32


def test_each_image_is_prefilled_once(run_rows, tmp_path):
    noise = np.random.default_rng(0)
    images = [
        encoded(Image.fromarray(noise.integers(0, 256, (256, 256, 3), np.uint8))) for _ in range(IMAGES)
    ]
    # An image takes 64 positions, so the encoder's cache holds two.
    engine = {"max_model_len": 128, "max_num_batched_tokens": 160, "block_size": BLOCK}
    engine |= {"mm_processor_kwargs": {"max_pixels": 256 * 256}, "limit_mm_per_prompt": {"video": 0}}
    job = {
        "model": save_tiny_qwen_vl(tmp_path / "model"),
        "engine": engine,
        "prompt": {"user": "{{ text }}", "images": "image"},
        "sampling": {"temperature": 0, "max_tokens": 2, "ignore_eos": True},
    }

    rows = run_rows(job, [{"image": image, "text": f"{n}?"} for image in images for n in range(QUESTIONS)])

    shared = IMAGES * (QUESTIONS - 1) * 2 * BLOCK / sum(row["num_prompt_tokens"] for row in rows)
    assert run_rows.summary["engine"]["cache_hit_rate"] == pytest.approx(shared, abs=0.002)

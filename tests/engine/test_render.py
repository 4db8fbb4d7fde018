"""Rendering rows that share media, with the model's real processor."""

import io
from unittest import mock

import numpy as np
import torch
from PIL import Image
from transformers import AutoImageProcessor

from omni_batch.config import Stage
from omni_batch.config.schema import Limits
from omni_batch.engine import media
from omni_batch.engine.arguments import vllm_config
from omni_batch.engine.render import RowRenderer, load_processor
from omni_batch.omni import omni_renderer
from omni_batch.records import Media, Prompt
from omni_batch.worker.messages import EngineSpec, Settings, Work

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"


def test_a_shared_image_is_decoded_and_processed_once_into_the_references_pixels():
    file = io.BytesIO()
    Image.fromarray(np.random.default_rng(0).integers(0, 256, (300, 401, 3), np.uint8)).save(file, "JPEG")
    reference = AutoImageProcessor.from_pretrained(MODEL)
    expected = reference([Image.open(file)], return_tensors="pt")["pixel_values"][0]
    stage = Stage(model={"name": MODEL}, engine={"dtype": "float32"}, prompt={"user": "any"})
    renderer = omni_renderer(vllm_config(EngineSpec.of(stage), 1, 1 << 33))
    load_processor(renderer)
    image = Media("image", file.getvalue(), digest="same")
    turns = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": q}]} for q in "abc"]
    works = [Work(row, Prompt(messages=[turn], media=(image,)), "") for row, turn in enumerate(turns)]

    kind = type(reference)
    with (
        mock.patch.object(media, "decode_image", wraps=media.decode_image) as decode,
        mock.patch.object(kind, "preprocess", autospec=True, side_effect=kind.preprocess) as process,
    ):
        requests = list(RowRenderer(renderer).render(Settings(stage, frozenset(), Limits()), works))

    assert (decode.call_count, process.call_count, len(requests)) == (1, 1, 3)
    for request in requests:
        (item,) = request.pieces[0]["mm_kwargs"]["image"]
        assert torch.equal(item.get_data()["pixel_values"], expected)

import numpy as np
import pytest
import torch
import transformers as tf
from PIL import Image
from transformers.image_processing_backends import TorchvisionBackend

from omni_batch.engine.pixel_layout import convert_layouts_with_opencv
from omni_batch.media.shared_image import SharedImage

PROCESSORS = ["Idefics3Image", "Qwen2VLImage", "CLIPImage", "Gemma3Image", "LlavaNextImage", "PixtralImage"]


@pytest.mark.parametrize("name", [*PROCESSORS, "Qwen3VLVideo"])
@pytest.mark.parametrize("lane", ["cpu", pytest.param("release", marks=pytest.mark.release)])
def test_processors_give_the_same_values(monkeypatch, lane, name):
    rng = np.random.default_rng(0)
    options = {"do_image_splitting": False, "size": {"longest_edge": 300}} if "Idefics" in name else {}
    processor = getattr(tf, f"{name}Processor")(**options)
    arrays = [rng.integers(0, 256, (*size, 3), np.uint8) for size in [(333, 517), (56, 56), (3, 40), (40, 4)]]
    video = rng.integers(0, 256, (4, 70, 90, 3), np.uint8)

    def processed(wrap):
        if "Video" in name:
            return [processor([video], do_sample_frames=False, return_tensors="pt")]
        return [processor([wrap(Image.fromarray(array))], return_tensors="pt") for array in arrays]

    expected = processed(lambda image: image)
    for method in ("process_image", "resize"):  # so that they are put back
        monkeypatch.setattr(TorchvisionBackend, method, getattr(TorchvisionBackend, method))
    convert_layouts_with_opencv.__wrapped__()
    for found, wanted in zip(processed(SharedImage), expected, strict=True):
        torch.testing.assert_close(dict(found), dict(wanted), rtol=0, atol=0)

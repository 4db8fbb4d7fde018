"""Faster changes of pixel layout around transformers' image processors. No value changes.

Pillow interleaves a pixel's colours, transformers wants a plane for each, and torch resizes them interleaved
again. torch converts a byte at a time, which takes as long as the resizing. OpenCV is six times as fast.
"""

from functools import cache, wraps
from typing import Any

import cv2
import numpy as np
import torch
from PIL import Image
from transformers.image_processing_backends import TorchvisionBackend
from transformers.image_utils import ChannelDimension

from omni_batch.media.shared_image import SharedImage


@cache
def convert_layouts_with_opencv() -> None:
    """For every processor in this process."""
    process_image, resize = TorchvisionBackend.process_image, TorchvisionBackend.resize

    @wraps(process_image)
    def process_planes(self: Any, image: Any, *args: Any, **kwargs: Any) -> Any:
        if isinstance(image, SharedImage) and image.readonly and not args:
            image, kwargs["input_data_format"] = _planes(image.padded_pixels())[:3], ChannelDimension.FIRST
        return process_image(self, image, *args, **kwargs)

    @wraps(resize)
    def resize_interleaved(self: Any, image: Any, *args: Any, **kwargs: Any) -> Any:
        if not _is_rgb_planes(image):
            return resize(self, image, *args, **kwargs)
        frames = []
        for planes in image.reshape(-1, *image.shape[-3:]).numpy():
            interleaved = torch.from_numpy(cv2.merge(list(planes))).permute(2, 0, 1)
            frames.append(_planes(resize(self, interleaved, *args, **kwargs).permute(1, 2, 0).numpy()))
        resized = torch.stack(frames) if len(frames) > 1 else frames[0]
        return resized.reshape(*image.shape[:-2], *resized.shape[-2:])

    # Older releases of transformers leave the pixels interleaved, which costs nothing.
    if TorchvisionBackend().process_image(Image.new("RGB", (8, 8))).is_contiguous():
        TorchvisionBackend.process_image = process_planes  # type: ignore[method-assign]
    if torch.backends.cpu.get_cpu_capability().startswith("AVX"):  # elsewhere torch has other kernels
        TorchvisionBackend.resize = resize_interleaved  # type: ignore[method-assign]


def _is_rgb_planes(image: Any) -> bool:
    is_bytes = type(image) is torch.Tensor and image.dtype == torch.uint8 and image.is_cpu
    return is_bytes and image.shape[-3:-2] == (3,) and image.numel() > 0 and image.stride(-1) == 1


def _planes(pixels: np.ndarray) -> torch.Tensor:
    planes = np.empty((pixels.shape[2], *pixels.shape[:2]), np.uint8)
    cv2.split(pixels, list(planes))
    return torch.from_numpy(planes)

"""An image that passes through vLLM and transformers without being copied at every hand-over."""

from typing import Any

import cv2
import numpy as np
import pyarrow as pa
from PIL import Image

# Pillow exports only pixels that lie in one piece of memory, and would cut large images into several.
Image.core.set_use_block_allocator(1)  # type: ignore[attr-defined]


class SharedImage(Image.Image):
    """The pixels of an RGB image, without its metadata. Pillow copies them before any change.

    vLLM copies an image each time that it parses a prompt's media, and Pillow takes three passes to make
    an array. For a large photograph, those cost as much as resizing it.
    """

    def __init__(self, image: Image.Image) -> None:
        super().__init__()
        self.im, self._mode, self._size = image.im, image.mode, image.size
        self.readonly = 1

    def copy(self) -> Image.Image:
        return SharedImage(self) if self.readonly else super().copy()

    @property
    def __array_interface__(self) -> dict[str, Any]:
        if self.readonly:
            raise AttributeError  # so that numpy calls `__array__`, whose result it does not copy again
        return super().__array_interface__

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(cv2.cvtColor(self.padded_pixels(), cv2.COLOR_RGBA2RGB), dtype)

    def padded_pixels(self) -> np.ndarray:
        """Pillow's own memory, which has four bytes a pixel."""
        return pa.array(self).flatten().to_numpy().reshape(self.height, self.width, 4)

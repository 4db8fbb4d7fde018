"""Images, arrays and tensors from Python as plain data, losslessly and without importing their libraries."""

import base64
import datetime
import decimal
import enum
import io
import os
import sys
import uuid
from collections.abc import Mapping
from typing import Any

import numpy as np

PNG_MODES = ("1", "L", "LA", "P", "RGB", "RGBA", "I;16")


def is_image(value: Any) -> bool:
    return "PIL.Image" in sys.modules and isinstance(value, sys.modules["PIL.Image"].Image)


def is_tensor(value: Any) -> bool:
    if isinstance(value, np.ndarray):
        return value.dtype.kind in "biuf"
    return "torch" in sys.modules and isinstance(value, sys.modules["torch"].Tensor)


def encode_image(image: Any) -> bytes:
    encoded = io.BytesIO()
    image.load()
    # With its EXIF, so that the image is turned upright just as its file would be.
    if image.mode in PNG_MODES:
        image.save(encoded, "PNG", compress_level=1, exif=image.getexif())
    else:
        image = image if image.mode in ("CMYK", "I", "F", "I;16B") else image.convert("RGBA")
        orientation = {tag: value for tag, value in image.getexif().items() if tag == 0x0112}
        image.save(encoded, "TIFF", compression="raw", tiffinfo=orientation)
    return encoded.getvalue()


def encode_tensor(tensor: Any) -> dict[str, Any]:
    if isinstance(tensor, np.ndarray):
        data, dtype = tensor.astype(tensor.dtype.newbyteorder("<"), copy=False).tobytes(), tensor.dtype.name
    else:
        flat = tensor.detach().cpu().contiguous().reshape(-1)
        data = flat.view(sys.modules["torch"].uint8).numpy().tobytes()  # NumPy has no bfloat16
        dtype = str(tensor.dtype).removeprefix("torch.")
    return {"data": data, "shape": list(tensor.shape), "dtype": dtype}


def to_json_value(value: Any) -> Any:
    """The JSON form of a value that JSON has no type for."""
    if is_tensor(value):
        tensor = encode_tensor(value)
        return {"__tensor__": base64.b64encode(tensor.pop("data")).decode(), **tensor}
    if is_image(value):
        return _data_url("image/png" if value.mode in PNG_MODES else "image/tiff", encode_image(value))
    if isinstance(value, bytes | bytearray | memoryview):
        return _data_url("application/octet-stream", bytes(value))
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, enum.Enum):
        return value.value
    if isinstance(value, os.PathLike | uuid.UUID | decimal.Decimal | datetime.date | datetime.time):
        return str(value)
    raise TypeError(f"a value of type {type(value).__name__} cannot be stored")


def _data_url(media_type: str, content: bytes) -> str:
    return f"data:{media_type};base64,{base64.b64encode(content).decode()}"

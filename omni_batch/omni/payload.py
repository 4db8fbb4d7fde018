"""Tensors as bytes, shape and dtype: the only form that crosses every process boundary inside vLLM."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from vllm import SamplingParams

from omni_batch.arrow.encoding import encode_tensor
from omni_batch.records import Tensor

_TENSOR = "__tensor__"


def raw_bytes(tensor: torch.Tensor) -> np.ndarray:
    """A flat uint8 view, which NumPy can hold even for bfloat16."""
    return tensor.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy()


def from_raw_bytes(data: Any, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
    """The inverse of `raw_bytes`. It shares the memory of `data`, which must be writable."""
    return torch.frombuffer(data, dtype=dtype).view(shape) if len(data) else torch.empty(shape, dtype=dtype)


def to_torch(tensor: Tensor) -> torch.Tensor:
    dtype = getattr(torch, tensor.dtype, None)
    if not isinstance(dtype, torch.dtype):
        raise ValueError(f"unknown tensor dtype {tensor.dtype!r}")
    return from_raw_bytes(bytearray(tensor.data), tuple(tensor.shape), dtype)


def pack(value: Any) -> Any:
    """Nested dicts, lists, scalars and tensors, as values that msgpack carries unchanged."""
    if isinstance(value, np.ndarray | torch.Tensor):
        value = Tensor(**encode_tensor(value))
    if isinstance(value, Tensor):
        return {_TENSOR: value.data, "shape": list(value.shape), "dtype": value.dtype}
    if isinstance(value, Mapping):
        return {key: pack(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [pack(item) for item in value]
    if isinstance(value, np.generic):
        return value.item()
    if value is None or isinstance(value, str | bytes | int | float):
        return value
    raise ValueError(f"cannot send a {type(value).__name__} to the engine; use tensors, lists and scalars")


def unpack(value: Any) -> Any:
    """The inverse of `pack`, with every array as a torch tensor."""
    if isinstance(value, Tensor):
        return to_torch(value)
    if isinstance(value, Mapping):
        if _TENSOR in value:
            return to_torch(Tensor(value[_TENSOR], value["shape"], value["dtype"]))
        return {key: unpack(item) for key, item in value.items()}
    if isinstance(value, list):
        return [unpack(item) for item in value]
    return value


def additional_information(params: SamplingParams) -> dict[str, Any]:
    """A request's `additional_information`, for code inside the engine such as a logits processor."""
    return unpack((params.extra_args or {}).get("additional_information", {}))

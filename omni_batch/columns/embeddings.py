"""From captured states to the value of an embedding's column."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from omni_batch.config import Embedding
from omni_batch.errors import RowError
from omni_batch.tasks import unit
from omni_batch.vectors import narrowed

_EXPONENT = 0x7F80  # of a bfloat16; all ones in an infinity or a NaN

# Positions, bytes and width: once for `hidden`, and once for each media item for `encoder`.
Captured = list[tuple[int, bytes, int]]


def travels_as_bfloat16(embedding: Embedding) -> bool:
    """States that need no more arithmetic leave the engine as they are stored. All others are float32."""
    return embedding.dtype == "bfloat16" and embedding.pool == "none" and not embedding.normalize


def finished_embedding(name: str, embedding: Embedding, pieces: Sequence[Captured]) -> Any:
    """Pooled over the pieces of a row, normalised and cast. An encoder gives a vector per media item."""
    items = [_joined(name, embedding, item) for item in zip(*pieces, strict=True)]
    return items if embedding.of == "encoder" else items[0]


def _joined(name: str, embedding: Embedding, pieces: Sequence[tuple[int, bytes, int]]) -> np.ndarray | None:
    counts = [count for count, _, _ in pieces if count]
    if not counts:
        return None
    sent = np.uint16 if travels_as_bfloat16(embedding) else np.float32
    arrays = [np.frombuffer(data, sent).reshape(-1, width) for count, data, width in pieces if count]
    value: np.ndarray = np.concatenate(arrays) if len(arrays) > 1 else arrays[0]
    if embedding.pool != "none":
        value = value[-1] if embedding.pool == "last" or len(value) == 1 else np.average(value, 0, counts)
    if embedding.normalize:  # each layer by itself, or the deepest would outweigh the others
        value = unit(value.reshape(*value.shape[:-1], len(embedding.layers), -1)).reshape(value.shape)
    if embedding.dtype == "bfloat16":
        value = value if sent is np.uint16 else narrowed(value)
        is_finite = (value & _EXPONENT).max() != _EXPONENT
    else:
        with np.errstate(over="ignore"):
            value = value.astype(embedding.dtype, copy=False)
        is_finite = np.isfinite(value).all()
    if not is_finite:
        raise RowError("engine", f"embedding {name!r} is not finite as {embedding.dtype}")
    return value

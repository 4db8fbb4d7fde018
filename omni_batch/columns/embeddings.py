"""From captured states to the value of an embedding's column."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from omni_batch.config import Embedding
from omni_batch.errors import RowError
from omni_batch.tasks import unit

# Positions, float32 bytes and width: once for `hidden`, and once for each media item for `encoder`.
Captured = list[tuple[int, bytes, int]]


def finished_embedding(name: str, embedding: Embedding, pieces: Sequence[Captured]) -> Any:
    """Pooled over the pieces of a row, normalised and cast. Of an encoder, a list with one for each item."""
    items = [_joined(name, embedding, item) for item in zip(*pieces, strict=True)]
    return items if embedding.of == "encoder" else items[0]


def _joined(name: str, embedding: Embedding, pieces: Sequence[tuple[int, bytes, int]]) -> np.ndarray | None:
    counts = [count for count, _, _ in pieces if count]
    if not counts:
        return None
    value = np.concatenate(
        [np.frombuffer(data, np.float32).reshape(-1, width) for count, data, width in pieces if count]
    )
    if embedding.pool != "none":
        value = value[-1] if embedding.pool == "last" or len(value) == 1 else np.average(value, 0, counts)
    with np.errstate(over="ignore"):
        value = (unit(value) if embedding.normalize else value).astype(embedding.dtype)
    if not np.isfinite(value).all():
        raise RowError("engine", f"embedding {name!r} is not finite as {embedding.dtype}")
    return value

"""An embedding column as an array, without a Python object for each number."""

from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa

if TYPE_CHECKING:
    import torch


# Neither Arrow nor NumPy has bfloat16, so its bits are stored as this.
BFLOAT16 = pa.uint16()
_NAN = 0x7FC0


def to_numpy(column: pa.Array | pa.ChunkedArray) -> np.ndarray:
    """`[rows, width]` for a pooled `hidden` column, with NaN for a null row.

    A column with a list in each row (items or positions) gives `[rows, length, width]`, padded with NaN to
    the longest. Where there are no nulls, no padding and one chunk, the array shares the column's memory.
    bfloat16 is widened to float32, which is exact.
    """
    stored = _stored(column)
    return (stored.astype(np.uint32) << 16).view(np.float32) if stored.dtype == np.uint16 else stored


def to_torch(column: pa.Array | pa.ChunkedArray) -> torch.Tensor:
    """As `to_numpy`, but bfloat16 stays so, and it is always a copy, since Arrow's memory is read-only."""
    import torch

    tensor = torch.tensor(_stored(column))
    return tensor.view(torch.bfloat16) if tensor.dtype == torch.uint16 else tensor


def narrowed(values: np.ndarray) -> np.ndarray:
    """As bfloat16, rounded to the nearest and ties to even, as torch does."""
    bits = values.astype(np.float32).view(np.uint32)
    return np.where(np.isnan(values), _NAN, (bits + 0x7FFF + (bits >> 16 & 1)) >> 16).astype(np.uint16)


def _stored(column: pa.Array | pa.ChunkedArray) -> np.ndarray:
    if isinstance(column, pa.ChunkedArray):
        column = column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()
    if pa.types.is_floating(column.type) or column.type == BFLOAT16:
        return column.to_numpy(zero_copy_only=False)
    if not hasattr(column, "value_lengths"):
        raise TypeError(f"expected lists of floats, found {column.type}")
    items = _stored(column.flatten())
    lengths = column.value_lengths().fill_null(0).to_numpy()
    longest = column.type.list_size if pa.types.is_fixed_size_list(column.type) else lengths.max(initial=0)
    shape = (len(column), longest, *items.shape[1:])
    if len(items) == len(column) * longest:
        return items.reshape(shape)
    padded = np.full(shape, _NAN if items.dtype == np.uint16 else np.nan, items.dtype)
    padded[np.arange(longest) < lengths[:, None]] = items
    return padded

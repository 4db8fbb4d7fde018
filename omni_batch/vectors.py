"""An embedding column as an array, without a Python object for each number."""

from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa

if TYPE_CHECKING:
    import torch


def to_numpy(column: pa.Array | pa.ChunkedArray) -> np.ndarray:
    """`[rows, width]` for a pooled `hidden` column, with NaN for a null row.

    A column with a list in each row (items or positions) gives `[rows, length, width]`, padded with NaN to
    the longest. Where there are no nulls, no padding and one chunk, the array shares the column's memory.
    """
    if isinstance(column, pa.ChunkedArray):
        column = column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()
    if pa.types.is_floating(column.type):
        return column.to_numpy(zero_copy_only=False)
    if not hasattr(column, "value_lengths"):
        raise TypeError(f"expected lists of floats, found {column.type}")
    items = to_numpy(column.flatten())
    lengths = column.value_lengths().fill_null(0).to_numpy()
    longest = column.type.list_size if pa.types.is_fixed_size_list(column.type) else lengths.max(initial=0)
    shape = (len(column), longest, *items.shape[1:])
    if len(items) == len(column) * longest:
        return items.reshape(shape)
    padded = np.full(shape, np.nan, items.dtype)
    padded[np.arange(longest) < lengths[:, None]] = items
    return padded


def to_torch(column: pa.Array | pa.ChunkedArray) -> "torch.Tensor":
    """As `to_numpy`, but always a copy: Arrow's memory is read-only, and a tensor's never is."""
    import torch

    return torch.tensor(to_numpy(column))

import numpy as np
import pyarrow as pa
import pytest
import torch

import omni_batch
from omni_batch.vectors import narrowed

VECTOR = pa.list_(pa.float32(), 2)
NAN = [np.nan, np.nan]


def test_a_pooled_column_is_not_copied():
    column = pa.array([[1, 2], [3, 4], [5, 6]], VECTOR).slice(1)
    array = omni_batch.to_numpy(pa.chunked_array([column]))
    assert array.tolist() == [[3, 4], [5, 6]]
    assert np.shares_memory(array, column.values.to_numpy())


def test_nulls_and_short_rows_become_nan():
    pooled = pa.chunked_array([[[1, 2]], [None]], VECTOR)
    np.testing.assert_equal(omni_batch.to_numpy(pooled), [[1, 2], NAN])
    ragged = pa.array([[[1, 2], [3, 4]], None, [[5, 6]]], pa.list_(VECTOR))
    np.testing.assert_equal(omni_batch.to_numpy(ragged), [[[1, 2], [3, 4]], [NAN, NAN], [[5, 6], NAN]])


def test_half_precision_stays_half():
    column = pa.FixedSizeListArray.from_arrays(pa.array(np.float16([1, 2])), 2)
    assert omni_batch.to_torch(column).equal(torch.tensor([[1, 2]], dtype=torch.float16))


def test_other_columns_are_refused():
    with pytest.raises(TypeError, match="string"):
        omni_batch.to_numpy(pa.array(["text"]))


def test_bfloat16_is_rounded_as_torch_rounds_and_read_back_exactly():
    bits = np.random.default_rng(0).integers(0, 2**32, 4000, np.uint32)
    values = np.concatenate([bits, bits & 0xFFFF0000 | 0x8000]).view(np.float32)  # ties too
    expected = torch.tensor(values).bfloat16().view(-1, 2)
    vectors = pa.FixedSizeListArray.from_arrays(pa.array(narrowed(values)), 2)
    torch.testing.assert_close(omni_batch.to_torch(vectors), expected, rtol=0, atol=0, equal_nan=True)
    np.testing.assert_equal(omni_batch.to_numpy(vectors), expected.float().numpy())
    assert np.isnan(omni_batch.to_numpy(pa.array([[1, 2], None], vectors.type))[1]).all()

import pytest

from omni_batch.config.engine import whole_number


@pytest.mark.parametrize(
    ("value", "read"), [(2, 2), (2.0, 2), ("2", 2), ("two", 7), ("nan", 7), (0, 7), (None, 7)]
)
def test_a_quoted_number_counts_as_it_does_for_vllm(value, read):
    assert whole_number(value, 7) == read

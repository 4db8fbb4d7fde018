"""The kernels that stand in for vLLM's defaults on a CPU, against float32 torch."""

from itertools import pairwise

import pytest
import torch
import vllm._custom_ops  # noqa: F401
from torch.nn.functional import scaled_dot_product_attention

from omni_batch.engine import cpu

pytestmark = pytest.mark.skipif(not cpu.has_fast_kernels(), reason="needs a CPU engine with AVX-512 BF16")


@pytest.mark.parametrize("size", [32, 64, 72, 80, 128])
@pytest.mark.parametrize("lengths", [[1], [17, 17], [729], [64, 3, 1500, 40], [4200]])
def test_encoder_attention_is_as_exact_as_torchs(size, lengths):
    torch.manual_seed(0)
    query, key, value = (2 * torch.randn(sum(lengths), 3, 2, size)).bfloat16().unbind(1)
    bounds = torch.tensor([0, *lengths], dtype=torch.int32).cumsum(0)

    found = cpu.encoder_attention(query, key, value, size**-0.5, bounds)

    for start, end in pairwise(bounds.tolist()):
        run = [each[start:end].float().transpose(0, 1) for each in (query, key, value)]
        expected = scaled_dot_product_attention(*run).transpose(0, 1)
        torch.testing.assert_close(found[start:end].float(), expected, atol=0.03, rtol=0.01)

"""What stands in for vLLM's defaults on a CPU."""

from itertools import pairwise

import pytest
import torch
import vllm._custom_ops  # noqa: F401
from torch.nn.functional import scaled_dot_product_attention
from vllm.platforms import current_platform

from omni_batch.backend.messages import EngineSpec
from omni_batch.config import Stage
from omni_batch.engine.arguments import vllm_config
from omni_batch.engine.cpu import defaults as cpu
from omni_batch.engine.cpu import kernels


@pytest.mark.skipif(not current_platform.is_cpu(), reason="needs a CPU engine")
@pytest.mark.parametrize(
    ("native", "engine", "memory_bytes", "expected"),
    [
        (False, {}, 1 << 33, torch.float32),
        (True, {}, 1 << 33, torch.bfloat16),
        (False, {"dtype": "bfloat16"}, 1 << 33, torch.bfloat16),
        (False, {}, 1 << 10, torch.bfloat16),
    ],
)
def test_float32_replaces_an_emulated_type_if_it_fits_and_the_job_names_none(
    monkeypatch, tiny_model, native, engine, memory_bytes, expected
):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx2": True, "avx512_bf16": native})
    stage = Stage(model={"name": tiny_model}, engine=engine, prompt={"user": "any"})
    assert vllm_config(EngineSpec.of(stage), 1, memory_bytes).model_config.dtype == expected


@pytest.mark.skipif(not kernels.has_fast_attention(), reason="needs a CPU engine with AVX-512 BF16")
@pytest.mark.parametrize("size", [32, 64, 72, 80, 128])
@pytest.mark.parametrize("lengths", [[1], [17, 17], [729], [64, 3, 1500, 40], [4200]])
def test_encoder_attention_is_as_exact_as_torchs(size, lengths):
    torch.manual_seed(0)
    query, key, value = (2 * torch.randn(sum(lengths), 3, 2, size)).bfloat16().unbind(1)
    bounds = torch.tensor([0, *lengths], dtype=torch.int32).cumsum(0)

    found = kernels.encoder_attention(query, key, value, size**-0.5, bounds)

    for start, end in pairwise(bounds.tolist()):
        run = [each[start:end].float().transpose(0, 1) for each in (query, key, value)]
        expected = scaled_dot_product_attention(*run).transpose(0, 1)
        torch.testing.assert_close(found[start:end].float(), expected, atol=0.03, rtol=0.01)


@pytest.mark.parametrize("approximate", ["tanh", "none"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_replaced_gelu_is_the_same_function(approximate, dtype):
    states = torch.cat([torch.linspace(-12, 12, 10_001), torch.tensor([-1e30, -1e4, 1e4, 1e30])]).to(dtype)
    given, model = states.clone(), torch.nn.Sequential(torch.nn.GELU(approximate))
    expected = model(states)
    kernels.replace_gelus(model)
    torch.testing.assert_close(model(given), expected, atol=1e-6, rtol=1e-6)
    assert torch.equal(given, states)


@pytest.mark.skipif(not current_platform.is_cpu(), reason="needs a CPU engine")
@pytest.mark.parametrize(
    ("rows", "pooling", "compiles"),
    [(9_999, False, False), (10_000, False, True), (10_000, True, False), (100_000, True, True)],
)
def test_only_a_job_that_repays_it_is_compiled(monkeypatch, rows, pooling, compiles):
    monkeypatch.setattr(cpu.shutil, "which", lambda name: f"/usr/bin/{name}")
    assert cpu.default_arguments(rows, pooling)["enforce_eager"] is not compiles

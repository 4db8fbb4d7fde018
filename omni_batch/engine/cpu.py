"""Defaults and tuning for an engine on a CPU. On any other platform, nothing here has an effect."""

import math
import shutil
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import psutil
import torch
from torch import nn
from torch.nn import functional
from vllm.config import ModelConfig, VllmConfig
from vllm.model_executor.layers.layernorm import RMSNorm
from vllm.platforms import current_platform
from vllm.transformers_utils.config import get_safetensors_params_metadata

# Compiling a small model takes over a minute, which about 5,000 generated rows win back.
# Pooled rows take far less time each, and gain less.
ROWS_THAT_REPAY_COMPILING, POOLED_ROWS_THAT_REPAY_COMPILING = 10_000, 100_000

# Enough for a full batch of typical rows. The cache is zeroed at start-up, so more only costs time.
CACHED_TOKENS, TOKENS_A_ROW = 128 * 1024, 1024


def default_arguments(rows: int, pooling: bool) -> dict[str, Any]:
    if not current_platform.is_cpu():
        return {}
    enough = POOLED_ROWS_THAT_REPAY_COMPILING if pooling else ROWS_THAT_REPAY_COMPILING
    compiles = rows >= enough and shutil.which("g++") is not None
    # Only whole blocks are shared between prompts, and 32 is the smallest that the fast kernels take.
    return {"enforce_eager": not compiles, "block_size": 32}


def lacks_arithmetic(dtype: torch.dtype) -> bool:
    """Whether this CPU only emulates the type, which makes matrix products several times slower."""
    name = {torch.bfloat16: "bf16", torch.float16: "fp16"}.get(dtype)
    capabilities = [key for key, present in torch.cpu.get_capabilities().items() if present]
    return name is not None and not any(name in key for key in capabilities)


def is_better_in_float32(model: ModelConfig, memory_bytes: int) -> bool:
    if not current_platform.is_cpu() or model.quantization or not lacks_arithmetic(model.dtype):
        return False
    header = get_safetensors_params_metadata(model.model, revision=model.revision)
    weights = sum(math.prod(tensor["shape"]) for name, tensor in header.items() if name != "__metadata__")
    return 0 < 4 * weights <= memory_bytes // 3


def size_cache(config: VllmConfig, given: Mapping[str, Any], rows: int, memory_bytes: int) -> None:
    """vLLM's own default claims nine tenths of the machine, and fails if anything else is running."""
    cache, model, parallel = config.cache_config, config.model_config, config.parallel_config
    if not current_platform.is_cpu() or cache.kv_cache_memory_bytes or "gpu_memory_utilization" in given:
        return
    token_bytes = 2 * model.get_num_kv_heads(parallel) * model.get_head_size() * model.dtype.itemsize
    tokens = max(min(CACHED_TOKENS, rows * TOKENS_A_ROW), 2 * model.max_model_len)
    wanted = tokens * token_bytes * model.get_num_layers(parallel)
    affordable = min(memory_bytes // 3, psutil.virtual_memory().available // 2) // parallel.world_size
    cache.kv_cache_memory_bytes = min(max(wanted, 1 << 27), affordable)


def has_fast_attention() -> bool:
    """vLLM builds the kernel of `encoder_attention` for x86 with AVX-512 BF16."""
    return current_platform.is_cpu() and torch.cpu.get_capabilities().get("avx512_bf16", False)


def is_faster_unpacked(dtype: torch.dtype) -> bool:
    """Whether torch's product of many rows beats vLLM's on packed weights. It does by a tenth with AVX2."""
    return dtype == torch.float32 and torch.backends.cpu.get_cpu_capability() == "AVX2"


def one_item_at_a_time(group: Callable[..., Iterator[Any]]) -> Callable[..., Iterator[Any]]:
    """For batching encoder inputs. One item's activations stay in the CPU's cache; a batch's do not."""
    return lambda items, **options: (batch for item in items for batch in group([item], **options))


def encoder_attention(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, scale: float, bounds: torch.Tensor
) -> torch.Tensor:
    """Unmasked attention within each run of `[positions, heads, size]` that `bounds` marks off.

    vLLM's kernel for cross-attention is as exact as torch's for bfloat16, and over three times as fast.
    """
    size = query.shape[-1]
    # It takes heads in multiples of 32, and zeros change no product.
    query, key, value = (functional.pad(each, (0, -size % 32)).contiguous() for each in (query, key, value))
    starts, lengths = bounds[:-1].long(), bounds.diff().long()
    longest, output = int(lengths.max()), torch.empty_like(query)
    places = (starts[:, None] + torch.arange(longest)).clamp(max=len(key) - 1)
    runs = (places, torch.arange(len(starts)), lengths, lengths, starts, longest)
    torch.ops._C.extend_attention_cpu(
        query, key, value, output, key, value, *runs, scale, 0.0, True, 0, lengths, None
    )
    return output[..., :size]


def replace_gelus(model: nn.Module) -> None:
    """torch's tanh is slow, and a sigmoid gives the same function."""
    for gelu in model.modules():
        if type(gelu) is nn.GELU and gelu.approximate == "tanh":
            gelu.forward = _gelu_by_sigmoid


def _gelu_by_sigmoid(states: torch.Tensor) -> torch.Tensor:
    if states.dtype != torch.float32:  # each step would round
        return functional.gelu(states, approximate="tanh")
    slope = 2 * math.sqrt(2 / math.pi)
    return (states * states).mul_(0.044715 * slope).add_(slope).mul_(states).sigmoid_().mul_(states)


def fuse_norms(model: nn.Module) -> None:
    """Uncompiled, vLLM spells a norm out as eight tensor operations, although it has a kernel for it."""
    for norm in model.modules():
        if type(norm) is RMSNorm and norm.has_weight and norm.variance_size_override is None:
            norm.forward = partial(_fused_norm, norm)


def _fused_norm(norm: RMSNorm, states: torch.Tensor, residual: torch.Tensor | None = None) -> Any:
    tensors = (states, residual, norm.weight)
    fits = all(each is not None and each.is_contiguous() and each.dtype == states.dtype for each in tensors)
    if not fits or states.ndim != 2 or states.shape[1] % 32:
        return norm.forward_native(states, residual)
    torch.ops._C.fused_add_rms_norm(*tensors, norm.variance_epsilon)  # in place, as on a GPU
    return states, residual

"""Faster forms of a few operations on a CPU."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.nn import functional
from vllm.model_executor.layers.layernorm import RMSNorm
from vllm.platforms import current_platform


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
    """Uncompiled, vLLM computes a norm in eight tensor operations, although it has a kernel for it."""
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

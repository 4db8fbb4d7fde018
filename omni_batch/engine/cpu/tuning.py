"""Patches to the CPU worker of the one vLLM release that they were measured on."""

import os
import sys
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import vllm
from vllm.config import ModelConfig, VllmConfig
from vllm.model_executor.layers import utils as layer_utils
from vllm.model_executor.layers.attention import MMEncoderAttention
from vllm.multimodal.utils import group_and_batch_mm_kwargs
from vllm.platforms import current_platform
from vllm.v1.kv_cache_interface import MambaSpec

from omni_batch.engine.cpu import kernels

TUNED_RELEASE = "0.32."


def cpu_hooks() -> list[type]:
    """The classes to mix into vLLM's worker. OMNI_BATCH_CPU_TUNING=0 leaves out those that only add speed."""
    if not current_platform.is_cpu() or not vllm.__version__.startswith(TUNED_RELEASE):
        return []
    fixes: list[type] = [SeededDraws, MambaCheckpoints]
    return fixes if os.environ.get("OMNI_BATCH_CPU_TUNING") == "0" else [*fixes, Tuning]


class SeededDraws:
    vllm_config: VllmConfig
    model_runner: Any

    def sample_tokens(self, *args: Any, **kwargs: Any) -> Any:
        """V1 draws a token for a half-read prompt, drops it, and rewinds the request's seeded generator.

        A CPU's generator cannot be rewound, which kills the engine. So it is kept out of that draw.
        """
        runner = self.model_runner
        generators = {} if self.vllm_config.use_v2_model_runner else runner.input_batch.generators
        aside = {row: generators.pop(row) for row in list(generators) if runner.discard_request_mask.np[row]}
        output = super().sample_tokens(*args, **kwargs)  # type: ignore[misc]
        generators.update(aside)
        return output


class MambaCheckpoints:
    def get_kv_cache_spec(self) -> Any:
        """The CPU's Mamba-2 kernel gives no state from inside a step, and a prompt that crosses a cache block
        would kill the engine. With no checkpoints, the scheduler ends a step at the block's end instead."""
        specs = super().get_kv_cache_spec()  # type: ignore[misc]
        return {
            name: replace(spec, num_prefill_checkpoint_blocks=0) if isinstance(spec, MambaSpec) else spec
            for name, spec in specs.items()
        }


class Tuning:
    vllm_config: VllmConfig
    model_runner: Any

    def load_model(self, *args: Any, **kwargs: Any) -> None:
        config, pack = self.vllm_config.model_config, layer_utils.dispatch_cpu_unquantized_gemm
        unpacked = kernels.is_faster_unpacked(config.dtype) and not config.quantization
        layer_utils.dispatch_cpu_unquantized_gemm = _leave_unpacked if unpacked else pack
        try:
            super().load_model(*args, **kwargs)  # type: ignore[misc]
        finally:
            layer_utils.dispatch_cpu_unquantized_gemm = pack
        if unpacked and config.runner_type == "generate":
            _pack_decoder(self.model_runner.get_model())
        _tune(self.model_runner.get_model(), config)


def _tune(model: Any, config: ModelConfig) -> None:
    for name in ("gpu_model_runner", "gpu.mm.encoder_runner"):  # V1's and V2's
        if module := sys.modules.get(f"vllm.v1.worker.{name}"):
            batching = kernels.one_item_at_a_time(group_and_batch_mm_kwargs)
            module.group_and_batch_mm_kwargs = batching  # type: ignore[attr-defined]
    kernels.replace_gelus(model)
    if config.enforce_eager:
        kernels.fuse_norms(model)
    if not kernels.has_fast_attention():
        return
    for layer in model.modules():
        if isinstance(layer, MMEncoderAttention) and layer.num_heads == layer.num_kv_heads:
            layer._forward_sdpa = partial(_encoder_attention, layer)


def _leave_unpacked(layer: Any, remove_weight: bool) -> None:
    layer.cpu_linear = torch.nn.functional.linear


def _pack_decoder(model: Any) -> None:
    """Unlike a media encoder, it often multiplies only a few rows, which packed weights do faster."""
    encoders = tuple(f"{name}." for name in getattr(model, "_tower_model_names", ()))
    for name, layer in model.named_modules():
        if "cpu_linear" in vars(layer) and not f"{name}.".startswith(encoders):
            layer.quant_method.process_weights_after_loading(layer)


def _encoder_attention(layer: Any, query: Any, key: Any, value: Any, bounds: Any = None) -> torch.Tensor:
    if (
        query.dtype != torch.bfloat16
        or query.shape[1] != key.shape[1]
        or (bounds is not None and len(query) > 1)
    ):
        return MMEncoderAttention._forward_sdpa(layer, query, key, value, bounds)
    if bounds is None:
        bounds = torch.arange(len(query) + 1) * query.shape[1]
    shape = query.shape
    query, key, value = (each.reshape(-1, layer.num_heads, layer.head_size) for each in (query, key, value))
    return kernels.encoder_attention(query, key, value, layer.scale, bounds).reshape(shape)

"""Defaults for an engine on a CPU. On any other platform, nothing here has an effect."""

import math
import shutil
from collections.abc import Mapping
from typing import Any

import psutil
import torch
from vllm.config import ModelConfig, VllmConfig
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

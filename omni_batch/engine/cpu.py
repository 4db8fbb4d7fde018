"""Defaults and tuning for an engine on a CPU. On any other platform, nothing here has an effect."""

import shutil
from collections.abc import Mapping
from typing import Any

import psutil
from torch import nn
from vllm.config import VllmConfig
from vllm.platforms import current_platform

# Compiling takes about a minute and speeds the language model up by a tenth or more.
ROWS_THAT_REPAY_COMPILING = 10_000

# Enough for a full batch of typical rows. The cache is zeroed at start-up, so more only costs time.
CACHED_TOKENS = 128 * 1024


def default_arguments(rows: int) -> dict[str, Any]:
    if not current_platform.is_cpu():
        return {}
    compiles = rows >= ROWS_THAT_REPAY_COMPILING and shutil.which("g++") is not None
    # Only whole blocks are shared between prompts, and 32 is the smallest that the fast kernels take.
    return {"enforce_eager": not compiles, "block_size": 32}


def size_cache(config: VllmConfig, given: Mapping[str, Any], memory_bytes: int) -> None:
    """vLLM's own default claims nine tenths of the machine, and fails if anything else is running."""
    cache, model, parallel = config.cache_config, config.model_config, config.parallel_config
    if not current_platform.is_cpu() or cache.kv_cache_memory_bytes or "gpu_memory_utilization" in given:
        return
    token_bytes = 2 * model.get_num_kv_heads(parallel) * model.get_head_size() * model.dtype.itemsize
    wanted = max(CACHED_TOKENS, 2 * model.max_model_len) * token_bytes * model.get_num_layers(parallel)
    affordable = min(memory_bytes // 3, psutil.virtual_memory().available // 2) // parallel.world_size
    cache.kv_cache_memory_bytes = min(max(wanted, 1 << 27), affordable)


def tune_model(model: nn.Module) -> None:
    pass

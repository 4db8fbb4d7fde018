"""What the runner needs to know of `engine` and `sampling`, whose keys are vLLM's and are checked later."""

from collections.abc import Mapping
from contextlib import suppress
from fnmatch import fnmatchcase
from math import prod
from typing import Any

from omni_batch.errors import JobError

Options = Mapping[str, Any]

# Engine arguments that change where and how fast answers come, and the answers only by rounding. Any other,
# including one from a later vLLM, is taken to change them.
SPEED_ONLY = """
    *_parallel_size data_parallel_* enable_expert_parallel distributed_* cpu_distributed_timeout_seconds
    master_addr master_port nnodes node_rank device_ids numa_* disable_custom_all_reduce
    max_parallel_loading_workers download_dir hf_token trust_remote_code safetensors_* use_tqdm_on_load
    gpu_memory_utilization kv_cache_memory_bytes num_gpu_blocks_override block_size cpu_offload_* offload_*
    kv_offloading_* max_num_* long_prefill_token_threshold* enable_chunked_prefill disable_chunked_mm_input
    enable_prefix_caching prefix_caching_hash_algo async_scheduling scheduling_policy stream_interval
    enforce_eager compilation_config *cudagraph_capture_size* optimization_level performance_mode
    attention_backend mm_encoder_attn_backend mm_encoder_tp_mode disable_cascade_attn moe_backend
    mm_processor_cache_* mm_shm_cache_max_object_size_mb skip_mm_profiling renderer_num_workers
    max_loras max_cpu_loras max_lora_rank fully_sharded_loras max_logprobs served_model_name
    disable_log_stats log_* logging_config profiler_config otlp_traces_endpoint shutdown_timeout
""".split()  # noqa: SIM905
_PARALLEL_SIZES = ("tensor_parallel_size", "pipeline_parallel_size", "prefill_context_parallel_size")


def deciding_answers(engine: Options) -> dict[str, Any]:
    return {key: each for key, each in engine.items() if not any(fnmatchcase(key, p) for p in SPEED_ONLY)}


def num_ranks(engine: Options) -> int:
    sizes = {key: engine.get(key) or 1 for key in _PARALLEL_SIZES}
    for key, size in sizes.items():
        if not str(size).isdigit():
            raise JobError(f"engine.{key}: expected a positive whole number, found {size!r}.")
    return prod(map(int, sizes.values()))


def names_devices(engine: Options) -> bool:
    return bool(engine.get("device_ids"))


def splits_reasoning(engine: Options) -> bool:
    return bool(engine.get("reasoning_parser"))


def parses_tool_calls(engine: Options) -> bool:
    return bool(engine.get("tool_call_parser"))


def engine_arguments(engine: Options) -> dict[str, Any]:
    """Without the key that belongs to vLLM's server, which its engine does not know."""
    return {key: each for key, each in engine.items() if key != "tool_call_parser"}


def context_length(engine: Options, default: int) -> int:
    return whole_number(engine.get("max_model_len"), default)


def whole_number(value: Any, default: int) -> int:
    """An option that vLLM has yet to check, and so may be anything. Quoted digits are a number to it too."""
    if isinstance(value, str):
        with suppress(ValueError):
            value = float(value)
    return int(value) if isinstance(value, int | float) and 1 <= value < 2**63 else default

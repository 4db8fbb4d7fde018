"""Checking that every tensor-parallel rank holds the same inner states, since only rank 0 captures them."""

from collections.abc import Collection

import numpy as np
from vllm import LLMEngine, SamplingParams

from omni_batch.errors import JobError

PROBE_TOKENS = list(range(10, 26))


def check_ranks_agree(engine: LLMEngine, layers: Collection[int]) -> None:
    """Some models put off a layer's all-reduce, and then give each rank's partial sum as its state."""
    inner = sorted(set(layers) - {-1})
    if not inner or engine.vllm_config.parallel_config.tensor_parallel_size == 1:
        return
    if engine.model_config.is_encoder_decoder:  # whose only layer is the last, however it is numbered
        return
    wanted = {str(layer): {"layer": layer, "pool": "none"} for layer in inner}
    engine.collective_rpc("start_capture", args=(wanted, None, True))
    probe = engine.renderer.render_cmpl([{"prompt_token_ids": PROBE_TOKENS}])[0]
    request_id = engine.add_request("probe", probe, SamplingParams(max_tokens=1, temperature=0))
    while engine.has_unfinished_requests():
        engine.step()
    by_rank = engine.collective_rpc("take_captured", args=([(request_id, len(PROBE_TOKENS), 0)],))
    for name in wanted:
        first, *others = (np.frombuffer(found[name][0][1], np.float32) for (found,) in by_rank)
        if any(np.linalg.norm(other - first) > 0.02 * np.linalg.norm(first) for other in others):
            raise JobError(
                f"embeddings: with tensor parallelism, each rank of this model holds only a part of layer "
                f"{name}. Use layer -1, or engine.tensor_parallel_size=1."
            )

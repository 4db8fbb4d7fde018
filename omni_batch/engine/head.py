"""The model's own logits, with its scaling and capping, for any rows of a step."""

from typing import Any

import torch
from vllm.lora.layers import LogitsProcessorWithLoRA

from omni_batch.engine.scoring import Logits


def logits_function(runner: Any) -> Logits:
    model = runner.get_model()
    heads = [module for module in model.modules() if isinstance(module, LogitsProcessorWithLoRA)]

    def logits(states: torch.Tensor, adapter: int) -> torch.Tensor | None:
        slot = runner.lora_manager._adapter_manager.lora_index_to_id.index(adapter) if adapter else None
        wrappers = [head.punica_wrapper for head in heads]
        for head in heads:
            head.punica_wrapper = _OneAdapter(slot)
        try:
            return model.compute_logits(states)
        finally:
            for head, wrapper in zip(heads, wrappers, strict=True):
                head.punica_wrapper = wrapper

    return logits


class _OneAdapter:
    """Stands in for vLLM's LoRA kernels, which take row i of the logits to belong to the step's request i."""

    def __init__(self, slot: int | None) -> None:
        self._slot = slot

    def add_lora_logits(
        self, logits: torch.Tensor, states: torch.Tensor, down: torch.Tensor, up: torch.Tensor, scale: float
    ) -> torch.Tensor:
        if self._slot is not None:
            down, up = down[self._slot, 0], up[self._slot, 0]
            reduced = states.to(down.dtype) @ down.T
            logits[:, : len(up)].addmm_(reduced.to(logits.dtype), up.T.to(logits.dtype), alpha=scale)
        return logits

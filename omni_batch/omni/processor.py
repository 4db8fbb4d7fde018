"""A rendered prompt to one engine request, payloads included."""

import copy
from typing import Any

import torch
from vllm import LLMEngine, PoolingParams, SamplingParams
from vllm.inputs import split_enc_dec_input
from vllm.v1.engine import EngineCoreRequest
from vllm.v1.engine.input_processor import InputProcessor

from omni_batch.omni.payload import pack
from omni_batch.omni.renderer import PAYLOAD_KEYS


class OmniProcessor(InputProcessor):
    """vLLM's input processor, which also delivers payloads and refuses harmful prompt embeddings."""

    @classmethod
    def install(cls, engine: LLMEngine) -> None:
        """Send everything given to `engine.add_request` through this class."""
        # A second instance would measure the model's largest media item again, which takes seconds.
        engine.input_processor.__class__ = cls

    def process_inputs(
        self, request_id: str, prompt: Any, params: SamplingParams | PoolingParams, *args: Any, **kwargs: Any
    ) -> EngineCoreRequest:
        if not (isinstance(prompt, dict) and "type" in prompt):
            raise TypeError("expected a rendered prompt: the output of render_chat or render_cmpl")
        if prompt["type"] == "embeds":
            prompt = {**prompt, "prompt_embeds": self._usable(prompt["prompt_embeds"], params)}
        _, decoder = split_enc_dec_input(prompt)
        if payloads := {key: pack(decoder[key]) for key in PAYLOAD_KEYS if key in decoder}:
            field = "extra_args" if isinstance(params, SamplingParams) else "extra_kwargs"
            params = copy.copy(params)
            setattr(params, field, (getattr(params, field) or {}) | payloads)
        return super().process_inputs(request_id, prompt, params, *args, **kwargs)

    def _usable(self, embeds: torch.Tensor, params: SamplingParams | PoolingParams) -> torch.Tensor:
        # Both look up the prompt's token ids inside the engine, and there are none.
        if isinstance(params, SamplingParams) and (
            params.repetition_penalty != 1 or params.prompt_logprobs is not None
        ):
            raise ValueError(
                "prompt embeddings work with neither a repetition penalty nor prompt logprobs; "
                "set sampling.repetition_penalty=1 and leave prompt_logprobs unset"
            )
        return usable_embeddings(embeds, self.model_config.get_inputs_embeds_size(), self.model_config.dtype)


def usable_embeddings(embeds: torch.Tensor, width: int, dtype: torch.dtype) -> torch.Tensor:
    if embeds.ndim != 2 or embeds.shape[1] != width:
        raise ValueError(f"embeddings have shape {list(embeds.shape)}, and the model takes [tokens, {width}]")
    embeds = embeds.to(dtype)
    if not embeds.isfinite().all():
        raise ValueError(f"embeddings hold NaN or infinity as {dtype}")
    return embeds

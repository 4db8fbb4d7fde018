"""vLLM's own renderer for the model, extended so that omni prompt keys reach the engine input."""

from functools import cache
from typing import Any

from vllm.config import VllmConfig
from vllm.renderers import BaseRenderer, renderer_from_config

# Stock vLLM has no place for these in an engine request; the processor delivers them.
PAYLOAD_KEYS = (
    "additional_information",
    "model_intermediate_buffer",
    "negative_prompt",
    "negative_prompt_embeds",
)
KEPT_KEYS = ("prompt", "cache_salt", "prompt_embeds", *PAYLOAD_KEYS)


class OmniRenderer(BaseRenderer):
    """Mixed in before the model's renderer class; `omni_renderer` builds one.

    Every public render method, chat or completion, ends in one of the two methods overridden here.
    """

    def process_for_engine(self, prompt: dict[str, Any], *args: Any, **kwargs: Any) -> dict[str, Any]:
        rendered = super().process_for_engine(self._routed(prompt), *args, **kwargs)
        return _with_kept_keys(rendered, prompt)

    async def process_for_engine_async(
        self, prompt: dict[str, Any], *args: Any, **kwargs: Any
    ) -> dict[str, Any]:
        rendered = await super().process_for_engine_async(self._routed(prompt), *args, **kwargs)
        return _with_kept_keys(rendered, prompt)

    def _routed(self, prompt: dict[str, Any]) -> dict[str, Any]:
        """Processor arguments can ask for work on their own, such as the size of an image to generate."""
        if "encoder_prompt" in prompt:
            return {**prompt, "encoder_prompt": self._routed(prompt["encoder_prompt"])}
        if self.mm_processor is None or prompt.get("mm_processor_kwargs") is None:
            return prompt
        if prompt.get("multi_modal_data") or "prompt_embeds" in prompt:
            return prompt
        return {**prompt, "multi_modal_data": _NoMedia()}


class _NoMedia(dict[str, Any]):
    """Empty but truthy, since vLLM chooses the multimodal processor only if a prompt's media are truthy."""

    def __bool__(self) -> bool:
        return True


def _with_kept_keys(rendered: dict[str, Any], prompt: dict[str, Any]) -> dict[str, Any]:
    if "encoder_prompt" not in prompt:
        return {key: prompt[key] for key in KEPT_KEYS if prompt.get(key) is not None} | rendered
    # The request is made from the decoder's half, so that is where payloads given to either half go.
    encoder = {key: value for key, value in prompt["encoder_prompt"].items() if key in PAYLOAD_KEYS}
    decoder = _with_kept_keys(rendered["decoder_prompt"], encoder | (prompt["decoder_prompt"] or {}))
    return {**rendered, "decoder_prompt": decoder}


@cache
def _extended(stock: type) -> type:
    return type(f"Omni{stock.__name__}", (OmniRenderer, stock), {})


def omni_renderer(config: VllmConfig) -> Any:
    """An instance of both `OmniRenderer` and the renderer class that vLLM picks for this model."""
    renderer = renderer_from_config(config)
    renderer.__class__ = _extended(renderer.__class__)
    return renderer

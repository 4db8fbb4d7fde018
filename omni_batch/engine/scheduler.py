"""Mixins for vLLM's scheduler, which keep prefix-cache hits that it would lose, or limit them."""

from functools import partial
from typing import Any

from vllm.config import VllmConfig
from vllm.utils.import_utils import resolve_obj_by_qualname

from omni_batch.engine.scoring import TARGETS, cache_hit_limit

_KEY = "omni_batch_scheduler"


def hook_into_scheduler(config: VllmConfig, scores_tokens: bool) -> None:
    has_encoder_cache = config.model_config.is_multimodal_model and not config.model_config.is_encoder_decoder
    if not scores_tokens and not (has_encoder_cache and config.scheduler_config.scheduler_cls is None):
        return
    base = config.scheduler_config.get_scheduler_cls()
    config.additional_config = {**config.additional_config, _KEY: f"{base.__module__}.{base.__qualname__}"}
    config.scheduler_config.scheduler_cls = f"{__name__}.make_scheduler"


def attends_ahead(config: VllmConfig) -> bool:
    """Whether a prompt's text is read in both directions, so that a position sees the token it scores."""
    model = config.model_config
    return (
        "PrefixLM" in config.additional_config[_KEY]
        or getattr(model.hf_text_config, "is_causal", True) is False
    )


def make_scheduler(vllm_config: VllmConfig, **arguments: Any) -> Any:
    base = resolve_obj_by_qualname(vllm_config.additional_config[_KEY])
    return type(base.__name__, (WaitsForEncoder, LimitedHits, base), {})(vllm_config=vllm_config, **arguments)


class WaitsForEncoder:
    """A request starts only once there is room to encode its first media item.

    vLLM would start it on the few tokens before that item. A request looks in the prefix cache only when it
    starts, so all those that share the item would then compute its positions for themselves.
    """

    running: list[Any]
    scheduler_config: Any

    def _try_schedule_encoder_inputs(
        self, request: Any, computed: int, asked: int, *args: Any, **kwargs: Any
    ) -> tuple[Any, ...]:
        inputs, granted, *rest = super()._try_schedule_encoder_inputs(  # type: ignore[misc]
            request, computed, asked, *args, **kwargs
        )
        if granted < asked and self.running and not request.num_computed_tokens:
            first = request.mm_features[0].mm_position
            lacks_tokens = self.scheduler_config.disable_chunked_mm_input and (
                computed + asked < first.offset + first.length
            )
            if not inputs and not lacks_tokens and computed + granted <= first.offset:
                granted = 0
        return inputs, granted, *rest


class LimitedHits:
    """A hit ends before the first position to score. Should one get past, the row runs again uncached."""

    kv_cache_manager: Any

    def __init__(self, **arguments: Any) -> None:
        from vllm.v1.request import Request

        super().__init__(**arguments)
        if not hasattr(Request, "get_prefix_cache_hit_limit"):
            manager = self.kv_cache_manager
            manager.get_computed_blocks = partial(_limited_lookup, manager, manager.get_computed_blocks)

    def add_request(self, request: Any) -> None:
        extras = (request.sampling_params and request.sampling_params.extra_args) or {}
        if (targets := extras.get(TARGETS)) is not None:
            limits = (cache_hit_limit(targets), getattr(request, "prefix_cache_hit_limit", None))
            request.prefix_cache_hit_limit = min(limit for limit in limits if limit is not None)
        super().add_request(request)  # type: ignore[misc]


def _limited_lookup(manager: Any, lookup: Any, request: Any) -> Any:
    """vLLM 0.32 does not read `prefix_cache_hit_limit`."""
    limit, coordinator = getattr(request, "prefix_cache_hit_limit", request.num_tokens), manager.coordinator
    find = coordinator.find_longest_cache_hit
    coordinator.find_longest_cache_hit = lambda hashes, most: find(hashes, min(most, limit))
    try:
        return lookup(request)
    finally:
        coordinator.find_longest_cache_hit = find

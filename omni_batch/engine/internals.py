"""Hooking capture into vLLM's model runners, V1 and V2, whose attributes are not public."""

import dataclasses
import sys
from collections.abc import Collection
from typing import Any

import psutil
import torch
from vllm.config import ModelConfig, VllmConfig
from vllm.model_executor.models.interfaces import EagleModelMixin
from vllm.utils.import_utils import resolve_obj_by_qualname

from omni_batch.config import Embedding
from omni_batch.engine.capture import KEEP_STATES, Batch, BlockLayout, Capacity, Capture
from omni_batch.engine.cpu.tuning import cpu_hooks
from omni_batch.engine.head import logits_function
from omni_batch.engine.scoring import SCORES, TARGETS, Scorer, scoring_bytes
from omni_batch.errors import JobError, RunError

_KEY = "omni_batch"

# The sums kept beside the KV cache may take this share of the device memory that the weights leave.
_SHARE_FOR_BLOCK_SUMS = 0.05


def layer_index(model: ModelConfig, layer: int) -> int:
    """An index into transformers' `hidden_states`, counted from 0."""
    depth = _depth(model)
    if not -depth - 1 <= layer <= depth:
        raise ValueError(f"layer {layer} is out of range for a model with {depth} layers.")
    index = layer % (depth + 1)
    if index != depth and model.is_encoder_decoder:
        raise ValueError("vLLM gives only the last layer of an encoder-decoder model.")
    return index


def has_block_sums(config: VllmConfig) -> bool:
    """Not where a cache hit can name blocks that are gone (sliding windows) or were filled elsewhere."""
    model = config.model_config
    forgets = model.get_sliding_window() or model.attention_chunk_size or model.is_attention_free
    is_spread = config.kv_transfer_config or config.parallel_config.decode_context_parallel_size > 1
    return not (forgets or is_spread)


def hook_into_workers(config: VllmConfig, layers: Collection[int], scores_tokens: bool) -> None:
    """Have vLLM build its workers with `WorkerHooks`. A mere extension could not act before compilation."""
    parallel, model = config.parallel_config, config.model_config
    depth = _depth(model)
    bases = [name for name in (parallel.worker_cls, parallel.worker_extension_cls) if name]
    inner = sorted({layer % (depth + 1) for layer in layers} - {depth})
    # additional_config is part of the compile cache's key, as the choice of layers must be.
    ours = {
        "bases": bases,
        "layers": inner,
        "reserved_layers": len({layer % (depth + 1) for layer in layers}),
        "scores_tokens": scores_tokens,
    }
    config.additional_config = {**config.additional_config, _KEY: ours}
    parallel.worker_cls, parallel.worker_extension_cls = f"{__name__}.make_worker", ""


def make_worker(vllm_config: VllmConfig, **arguments: Any) -> Any:
    bases = [resolve_obj_by_qualname(name) for name in vllm_config.additional_config[_KEY]["bases"]]
    return type(bases[0].__name__, (WorkerHooks, *cpu_hooks(), *bases), {})(
        vllm_config=vllm_config, **arguments
    )


class WorkerHooks:
    """Mixed in before the platform's worker class. The engine calls its last two methods by RPC."""

    vllm_config: VllmConfig
    model_runner: Any
    device: torch.device
    rank: int
    _capture: Capture | None = None
    _scorer: Scorer | None = None
    _reserved: tuple[torch.Tensor, ...] = ()
    _reserved_blocks = sys.maxsize  # a CPU needs no reservation
    _encoder_outputs: list[torch.Tensor] | None = None

    def load_model(self, *args: Any, **kwargs: Any) -> None:
        runner, config = self.model_runner, self.vllm_config.model_config
        super().load_model(*args, **kwargs)  # type: ignore[misc]
        if layers := self.vllm_config.additional_config[_KEY]["layers"]:
            _require(runner, "use_aux_hidden_state_outputs")
            _return_layers(runner.get_model(), tuple(layers))
            runner.use_aux_hidden_state_outputs = True
        if self._is_v2 and config.is_encoder_decoder:
            self._watch_encoder(runner.model_state)
        if self.vllm_config.additional_config[_KEY]["scores_tokens"]:
            self._reserve(scoring_bytes(config.get_vocab_size()), "logits")
        self._reserve_for_capture()

    @torch.inference_mode()
    def execute_model(self, scheduled: Any, *args: Any, **kwargs: Any) -> Any:
        output = super().execute_model(scheduled, *args, **kwargs)  # type: ignore[misc]
        if (self._capture or self._scorer) and scheduled.total_num_scheduled_tokens:
            batch = self._batch(scheduled)
            if self._capture:
                self._record(self._capture, scheduled, batch)
            if self._scorer:
                self._score(self._scorer, scheduled, batch)
        return output

    @torch.inference_mode()
    def start_capture(
        self, wanted: dict[str, dict[str, Any]], top_k: int | None = None, on_every_rank: bool = False
    ) -> bool:
        """With a `top_k`, tokens are scored too. Returns whether requests may read the prefix cache."""
        self._capture, self._scorer, self._reserved = None, None, ()
        model = self.vllm_config.model_config
        if top_k is not None:
            self._check_internals()
            logits = logits_function(self.model_runner)
            self._scorer = Scorer(logits, model.get_vocab_size(), top_k, self.device, self.rank == 0)
        if not wanted or not (self.rank == 0 or on_every_rank):
            return True
        self._check_internals()
        embeddings = {name: Embedding(**fields) for name, fields in wanted.items()}
        for name, each in embeddings.items():
            embeddings[name] = each.model_copy(update={"layer": [layer_index(model, n) for n in each.layers]})
        self._capture = Capture(
            embeddings, model.get_hidden_size(), self.device, self._block_layout(), self._capacity.requests
        )
        return self._capture.allows_prefix_hits

    @torch.inference_mode()
    def take_captured(self, spans: list[tuple[str, int, int]]) -> list[Any]:
        """For each request, its embeddings by name and its `SCORES`. None where any of that is missing."""
        found: list[Any] = self._capture.take(spans) if self._capture else [{} for _ in spans]
        if not self._scorer:
            return found
        scores = self._scorer.take([request_id for request_id, _, _ in spans])
        pairs = zip(found, scores, strict=True)
        return [None if mine is None or own is None else mine | {SCORES: own} for mine, own in pairs]

    @property
    def _is_v2(self) -> bool:
        return getattr(self.vllm_config, "use_v2_model_runner", True)  # vLLM 0.36 has no other

    @property
    def _capacity(self) -> Capacity:
        scheduler, dtype = self.vllm_config.scheduler_config, self.vllm_config.model_config.dtype
        # The worker's window holds twice the running requests, and as many may finish between two takes.
        return Capacity(4 * scheduler.max_num_seqs, scheduler.max_num_batched_tokens, dtype.itemsize)

    def _reserve(self, size: int, purpose: str) -> None:
        """vLLM gives its cache all that is free after loading, and then caps torch's allocator.

        So our memory is held from now, and handed back to that allocator when capture starts.
        """
        self._reserved += (torch.empty(size, dtype=torch.uint8, device=self.device),)
        print(f"Reserved {size / 2**20:,.0f} MiB for {purpose}")

    def _reserve_for_capture(self) -> None:
        config, layers = self.vllm_config, self.vllm_config.additional_config[_KEY]["reserved_layers"]
        if not layers or self.rank != 0:
            return
        model, parallel, cache = config.model_config, config.parallel_config, config.cache_config
        columns = layers * model.get_hidden_size()
        free = cache.kv_cache_memory_bytes or _free_bytes(self.device)
        # In each layer, the cache holds a token's keys and values, or one latent vector.
        numbers = (1 if model.use_mla else 2) * model.get_num_kv_heads(parallel) * model.get_head_size()
        itemsize = model.dtype.itemsize if cache.cache_dtype == "auto" else 1
        block_bytes = cache.block_size * numbers * itemsize * model.get_num_layers(parallel)
        affordable = int(_free_bytes(self.device) * _SHARE_FOR_BLOCK_SUMS) // (4 * columns)
        self._reserved_blocks = min(cache.num_gpu_blocks_override or free // max(block_bytes, 1), affordable)
        self._reserve(self._capacity.device_bytes(columns, self._reserved_blocks), "capturing embeddings")

    def _batch(self, scheduled: Any) -> Batch:
        old, runner = scheduled.scheduled_cached_reqs, self.model_runner
        starts = dict(zip(old.req_ids, old.num_computed_tokens, strict=True))
        starts |= {new.req_id: new.num_computed_tokens for new in scheduled.scheduled_new_reqs}
        order = (runner.execute_model_state if self._is_v2 else runner).input_batch.req_ids
        return [(each, starts[each], scheduled.num_scheduled_tokens[each]) for each in order]

    def _score(self, scorer: Scorer, scheduled: Any, batch: Batch) -> None:
        for new in scheduled.scheduled_new_reqs:
            adapter = new.lora_request.lora_int_id if new.lora_request else 0
            scorer.admit(new.req_id, new.sampling_params.extra_args[TARGETS], adapter)
        scorer.record(batch, self.model_runner.execute_model_state.hidden_states)

    def _record(self, capture: Capture, scheduled: Any, batch: Batch) -> None:
        for new in scheduled.scheduled_new_reqs:
            media = [item.identifier for item in new.mm_features or () if item.modality != "prompt_embeds"]
            keep_states = KEEP_STATES in (new.sampling_params.extra_args or ())
            track = capture.admit(new.req_id, new.prompt_len, media, keep_states)
            track.blocks = list(new.block_ids[0])
        old = scheduled.scheduled_cached_reqs
        for request_id, blocks in zip(old.req_ids, old.new_block_ids, strict=True):
            track = capture.tracks[request_id]
            if not self._is_v2 and request_id in old.resumed_req_ids:  # V2 announces it as new
                track.blocks = []
            track.blocks += blocks[0] if blocks else ()

        state, order = self.model_runner.execute_model_state, [request_id for request_id, _, _ in batch]
        capture.record_media(order, self._encoded(capture, scheduled, order).get)
        if capture.layers:
            inner = self.vllm_config.additional_config[_KEY]["layers"]
            layers = dict(zip(inner, state.aux_hidden_states if inner else (), strict=True))
            layers[_depth(self.vllm_config.model_config)] = state.hidden_states
            capture.record_states(batch, [layers[index] for index in capture.layers])

    def _encoded(self, capture: Capture, scheduled: Any, order: list[str]) -> dict[str, torch.Tensor]:
        """The encoder outputs at hand, by their items' ids."""
        if self._encoder_outputs is not None:
            new = [each for each in order if scheduled.scheduled_encoder_inputs.get(each)]
            items = [item for each in new for item in capture.tracks[each].media]
            return dict(zip(items, self._encoder_outputs, strict=True)) if items else {}
        cache = self.model_runner.encoder_cache
        return {} if cache is None else cache.encoder_outputs if self._is_v2 else cache

    def _watch_encoder(self, model_state: Any) -> None:
        """V2 hands an encoder-decoder model's encoder outputs straight to the decoder, past the cache."""
        prepare_inputs = model_state.prepare_inputs

        def watched(*args: Any, **kwargs: Any) -> Any:
            inputs = prepare_inputs(*args, **kwargs)
            self._encoder_outputs = inputs["encoder_outputs"]
            return inputs

        model_state.prepare_inputs = watched

    def _block_layout(self) -> BlockLayout | None:
        """None where blocks have no sums, or those would take too much memory. Rows then share no prefix."""
        cache = self.model_runner.kv_cache_config
        if len(cache.kv_cache_groups) != 1 or not has_block_sums(self.vllm_config):
            return None
        if cache.num_blocks > self._reserved_blocks:
            return None
        (group,) = cache.kv_cache_groups
        spec = getattr(group, "kv_cache_spec", group)  # in vLLM 0.36, the group itself has the size
        return BlockLayout(cache.num_blocks, spec.block_size)

    def _check_internals(self) -> None:
        from vllm.v1.core.sched.output import CachedRequestData, NewRequestData, SchedulerOutput

        runner = self.model_runner
        _require(runner, "execute_model_state", "encoder_cache", "kv_cache_config")
        base = next(each for each in type(runner).__mro__ if each.__name__ == "GPUModelRunner")
        module = sys.modules[base.__module__]
        _require(module, "ExecuteModelState")
        _require(module.ExecuteModelState, "hidden_states", "aux_hidden_states")
        _require(module.ExecuteModelState if self._is_v2 else runner, "input_batch")
        if self._is_v2 and runner.encoder_cache is not None:
            _require(runner.encoder_cache, "encoder_outputs")
        _require(SchedulerOutput, "scheduled_new_reqs", "scheduled_cached_reqs", "scheduled_encoder_inputs")
        _require(NewRequestData, "prompt_len", "mm_features", "block_ids", "num_computed_tokens")
        _require(CachedRequestData, "new_block_ids", "num_computed_tokens")


def _free_bytes(device: torch.device) -> int:
    if device.type == "cpu":
        return psutil.virtual_memory().available
    torch.accelerator.empty_cache()  # of what loading left behind
    return torch.accelerator.get_memory_info()[0]


def _return_layers(model: Any, layers: tuple[int, ...]) -> None:
    """Have the model return these layers' states too, as it would for speculative decoding."""
    holders = [module for module in model.modules() if isinstance(module, EagleModelMixin)]
    for holder in holders:
        _require(holder, "_set_aux_hidden_state_layers", "_maybe_add_hidden_state")
        _copy_first_states(type(holder))
    # Without a holder, a model runs on transformers under vLLM 0.32, which would take layer 0 for the last.
    if hasattr(model, "set_aux_hidden_state_layers") and (holders or 0 not in layers):
        model.set_aux_hidden_state_layers(layers)
    elif len(holders) == 1:  # a multimodal model that does not pass on what its language model can do
        holders[0]._set_aux_hidden_state_layers(layers)
    else:
        raise JobError(f"embeddings: vLLM cannot give layers {list(layers)} of this model. Use layer -1.")


def _copy_first_states(holder: Any) -> None:
    """vLLM 0.32 keeps a state that has no residual yet by reference, and fused kernels then overwrite it."""
    keep = holder._maybe_add_hidden_state

    def keep_a_copy(self: Any, kept: Any, index: int, states: torch.Tensor, residual: Any) -> Any:
        needs_copy = residual is None and index in self.aux_hidden_state_layers
        return keep(self, kept, index, states.clone() if needs_copy else states, residual)

    holder._maybe_add_hidden_state = keep_a_copy


def _depth(model: ModelConfig) -> int:
    return getattr(model.hf_text_config, "decoder_layers", None) or model.get_total_num_hidden_layers()


def _require(owner: Any, *names: str) -> None:
    fields = {field.name for field in dataclasses.fields(owner)} if dataclasses.is_dataclass(owner) else set()
    if missing := [name for name in names if name not in fields and not hasattr(owner, name)]:
        raise RunError(
            f"states cannot be captured: this vLLM's {getattr(owner, '__name__', type(owner).__name__)} "
            f"has no {missing[0]}. Install a vLLM release that omni_batch declares."
        )

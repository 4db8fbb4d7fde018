"""From a job's `sampling`, and a row's own, to vLLM's sampling or pooling parameters."""

from functools import cache
from typing import Any

import msgspec
from vllm import PoolingParams, SamplingParams
from vllm.config import ModelConfig
from vllm.sampling_params import RequestOutputKind
from vllm.v1.serial_utils import MsgpackDecoder, MsgpackEncoder

from omni_batch.backend.messages import StageSettings
from omni_batch.backend.seeds import sample_seed
from omni_batch.engine.arguments import typed_options
from omni_batch.tasks import Model

# The most that vLLM's GPU sampler has room for. It finds out in mid-step, and dies.
SAMPLER_LIMITS = {"allowed_token_ids": 1024, "logit_bias": 1024}
MOST_STOP_IDS_WITH_MIN_TOKENS = 120  # of 128, leaving some for the model's own
NEVER = -1e9  # as a logit bias


class Parameters:
    """Makes the parameters of each engine request. There is one request for each sample of a row."""

    def __init__(self, model: ModelConfig, settings: StageSettings) -> None:
        stage = settings.stage
        self._kind = PoolingParams if stage.kind.pools else SamplingParams
        self._suppressed: dict[int, float] = {}
        defaults: dict[str, Any]
        if stage.kind.generates:
            defaults = {"max_tokens": None, **model.get_diff_sampling_param()}
            defaults |= {name: 0 for name in ("logprobs", "prompt_logprobs") if name in settings.include}
            defaults |= {"temperature": 0} if stage.prompt.transcribes else {}
            # A seed for the whole engine would give every replica and shard the same draws.
            defaults["seed"] = stage.engine.get("seed")
            # vLLM reads neither of these keys of a generation config.
            generation = {} if model.generation_config == "vllm" else model.try_get_generation_config()
            self._suppressed = dict.fromkeys(generation.get("suppress_tokens") or (), NEVER)
            if generation.get("eos_token_id") in (generation.get("begin_suppress_tokens") or ()):
                defaults["min_tokens"] = 1
        elif stage.kind.scores_tokens:  # vLLM takes no request that generates nothing
            defaults = {"max_tokens": 1, "temperature": 0, "detokenize": False}
        else:
            defaults = {"task": "classify" if has_labels(model) else "embed"}
        self._options = self._checked(defaults, {} if stage.kind.scores_tokens else stage.sampling)

    def for_row(self, own: dict[str, Any] | None, identity: str) -> list[Any]:
        options = self._checked(self._options, own) if own else self._options
        if self._kind is PoolingParams:
            if options.get("dimensions") != self._options.get("dimensions"):
                raise ValueError("a column's vectors have one length, so only the job can set `dimensions`")
            return [PoolingParams(**options)]
        fixed = {"n": 1, "output_kind": RequestOutputKind.FINAL_ONLY, "skip_clone": True}
        samples = [SamplingParams(**options | fixed) for _ in range(options.get("n", 1))]
        for index, params in enumerate(samples):
            if params.seed is not None:
                params.seed = sample_seed(params.seed, "seed" in (own or ()), identity, index)
        return samples

    def _checked(self, base: dict[str, Any], given: dict[str, Any]) -> dict[str, Any]:
        """Both together. Raises for what vLLM would accept now, and then die of."""
        options = base | typed_options("sampling", given, _fields(self._kind))
        if options.get("logit_bias"):  # JSON and the command line give its keys as text
            options["logit_bias"] = {int(token): float(bias) for token, bias in options["logit_bias"].items()}
        if self._suppressed:
            options["logit_bias"] = self._suppressed | (options.get("logit_bias") or {})
        if options.get("prompt_logprobs") is not None and options.get("skip_reading_prefix_cache") is False:
            raise ValueError(
                "prompt logprobs need every position computed; leave skip_reading_prefix_cache unset"
            )
        held_back = {"stop_token_ids": MOST_STOP_IDS_WITH_MIN_TOKENS} if options.get("min_tokens") else {}
        for key, most in (SAMPLER_LIMITS | held_back).items():
            if len(options.get(key) or ()) > most:
                raise ValueError(f"{key} has {len(options[key])} entries, and vLLM takes at most {most}")
        # An engine in its own process checks types only as it decodes a request, where an error hangs it.
        _decoder(self._kind).decode(MsgpackEncoder().encode(self._kind(**options)))
        return options


def has_labels(model: ModelConfig) -> bool:
    return model.convert_type == "classify" or "ForSequenceClassification" in model.architecture


def model_for_tasks(config: ModelConfig) -> Model:
    labels = config.hf_config.id2label if has_labels(config) else None
    generates = config.runner_type == "generate"
    return Model(config.model, generates, labels, 1 if generates or labels else config.embedding_size)


@cache
def _decoder(kind: type) -> MsgpackDecoder:
    return MsgpackDecoder(kind)


@cache
def _fields(kind: type) -> dict[str, Any]:
    return {field.name: field.type for field in msgspec.structs.fields(kind) if field.name[0] != "_"}

"""From a job's `sampling`, and a row's own, to vLLM's sampling or pooling parameters."""

from functools import cache
from typing import Any

import msgspec
from blake3 import blake3
from vllm import PoolingParams, SamplingParams
from vllm.config import ModelConfig
from vllm.sampling_params import RequestOutputKind

from omni_batch.engine.arguments import typed_options
from omni_batch.worker.messages import Settings


class Parameters:
    """Makes the parameters of each engine request. There is one request for each sample of a row."""

    def __init__(self, model: ModelConfig, settings: Settings) -> None:
        stage = settings.stage
        self._kind = SamplingParams if stage.task == "generate" else PoolingParams
        defaults: dict[str, Any]
        if stage.task == "generate":
            defaults = {"max_tokens": None, **model.get_diff_sampling_param()}
            defaults |= {name: 0 for name in ("logprobs", "prompt_logprobs") if name in settings.include}
            defaults |= {"temperature": 0} if stage.prompt.transcribes else {}
        else:
            defaults = {"task": "classify" if stage.task != "embed" and has_labels(model) else "embed"}
        self._options = defaults | self._typed(stage.sampling)

    def for_row(self, own: dict[str, Any] | None, identity: str) -> list[Any]:
        options = self._options | self._typed(own) if own else self._options
        if self._kind is PoolingParams:
            return [PoolingParams(**options)]
        if (count := options.get("n", 1)) < 1:
            raise ValueError(f"n must be at least 1, and is {count}")
        fixed = {"n": 1, "output_kind": RequestOutputKind.FINAL_ONLY, "skip_clone": True}
        samples = [SamplingParams(**options | fixed) for _ in range(count)]
        for index, params in enumerate(samples):
            if params.seed is not None:
                is_own = own is not None and "seed" in own
                params.seed = params.seed + index if is_own else _row_seed(params.seed, identity, index)
        return samples

    def _typed(self, given: dict[str, Any]) -> dict[str, Any]:
        options = typed_options("sampling", given, _fields(self._kind))
        if options.get("logit_bias"):  # JSON and the command line give its keys as text
            options["logit_bias"] = {int(token): float(bias) for token, bias in options["logit_bias"].items()}
        for key in ("stop_token_ids", "allowed_token_ids", "bad_words", "stop"):
            # vLLM does not check these types, and its engine core dies decoding a wrong one.
            if key in options:
                options[key] = msgspec.convert(options[key], _fields(self._kind)[key])
        return options


def has_labels(model: ModelConfig) -> bool:
    return model.convert_type == "classify" or "ForSequenceClassification" in model.architecture


def _row_seed(seed: int, identity: str, sample: int) -> int:
    return int.from_bytes(blake3(f"{seed}:{identity}:{sample}".encode()).digest(7))


@cache
def _fields(kind: type) -> dict[str, Any]:
    return {
        field.name: field.type for field in msgspec.structs.fields(kind) if not field.name.startswith("_")
    }

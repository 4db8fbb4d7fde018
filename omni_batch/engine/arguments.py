"""From a job's `model` and `engine` to vLLM's configuration."""

import dataclasses
import secrets
import typing
from collections.abc import Iterable, Mapping
from typing import Any

from pydantic import TypeAdapter
from vllm import EngineArgs
from vllm.config import VllmConfig
from vllm.usage.usage_lib import UsageContext

from omni_batch.backend.messages import EngineSpec
from omni_batch.engine import internals
from omni_batch.engine.adapters import adapter_arguments
from omni_batch.engine.cpu import defaults as cpu
from omni_batch.engine.scheduler import hook_into_scheduler
from omni_batch.errors import JobError, suggest

_SET_ELSEWHERE = {
    "model": "model.name",
    "revision": "model.revision",
    "data_parallel_size": "cluster.replicas",
}


def vllm_config(spec: EngineSpec, rows: int, memory_bytes: int) -> VllmConfig:
    """The job's own arguments win over every default chosen here."""
    given = typed_options("engine", spec.arguments, _engine_fields())
    for key, instead in _SET_ELSEWHERE.items():
        if given.get(key, 1) != 1:
            raise JobError(f"engine.{key}: set {instead} instead.")
    defaults: dict[str, Any] = {
        "model": spec.model.name,
        "revision": spec.model.revision,
        "max_model_len": -1,  # the model's context, or as much of it as the cache can hold
        "disable_log_stats": True,
        "interleave_mm_strings": True,  # or templates that take plain text would move all media to the front
        "mm_processor_cache_gb": 0.5,  # for each render process; the engine's is sized later
        "seed": secrets.randbits(32),  # with vLLM's 0, replicas, shards and restarts would draw alike
        **dict.fromkeys(spec.switches, True),
        **({"runner": "pooling"} if spec.pooling else {}),
        **adapter_arguments(spec),
        **cpu.default_arguments(rows, spec.pooling),
    }
    if given.get("tokenizer", spec.model.name) != spec.model.name:
        defaults["tokenizer_revision"] = "main"  # or vLLM looks for the model's commit in that repository
    # Without LLM_CLASS, vLLM picks the small batch limits of an online server.
    config = EngineArgs(**defaults | given).create_engine_config(UsageContext.LLM_CLASS)
    if "dtype" not in given and cpu.is_better_in_float32(config.model_config, memory_bytes):
        config = EngineArgs(**defaults | given, dtype="float32").create_engine_config(UsageContext.LLM_CLASS)
    cpu.size_cache(config, given, rows, memory_bytes)
    internals.hook_into_workers(config, spec.layers, spec.scores_tokens)
    hook_into_scheduler(config, spec.scores_tokens)
    return config


def typed_options(section: str, given: Mapping[str, Any], fields: Mapping[str, Any]) -> dict[str, Any]:
    """Refuse unknown keys, and build the nested configs that vLLM takes as objects only."""
    options = {}
    for key, value in given.items():
        if key not in fields:
            raise JobError(f"{section}.{key}: vLLM has no such option.{suggest(key, fields)}")
        if value is None:  # as elsewhere in a job, a null brings the default back
            continue
        kinds = typing.get_args(fields[key]) or (fields[key],)
        nested: Any = next(filter(dataclasses.is_dataclass, kinds), None)
        try:
            if nested and isinstance(value, dict):
                value = nested(
                    **typed_options(f"{section}.{key}", value, _fields(dataclasses.fields(nested)))
                )
            elif set(kinds) <= {int, float, bool, type(None)}:
                value = TypeAdapter(fields[key]).validate_python(value)
        except ValueError as error:
            raise JobError(f"{section}.{key}: {value!r} is not valid. {_first_problem(error)}") from None
        options[key] = value
    return options


def _engine_fields() -> dict[str, Any]:
    return _fields(dataclasses.fields(EngineArgs))


def _fields(fields: Iterable[dataclasses.Field[Any]]) -> dict[str, Any]:
    return {field.name: field.type for field in fields if field.init}


def _first_problem(error: Any) -> str:
    return error.errors()[0]["msg"] if hasattr(error, "errors") else str(error)

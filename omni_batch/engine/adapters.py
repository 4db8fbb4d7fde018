"""LoRA adapters: the room that the engine needs for them, and loading them before any row."""

import json
import re
import typing
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from vllm import EngineArgs, LLMEngine
from vllm.config.lora import MaxLoRARanks
from vllm.lora.request import LoRARequest
from vllm.platforms import current_platform

from omni_batch.backend.messages import EngineSpec
from omni_batch.errors import JobError
from omni_batch.plan import adapter_folder

# Each adapter that can be in a batch takes device memory for every layer.
MOST_IN_A_BATCH = 8
_EMBEDDINGS = "enable_lora_embedding_modules"


def adapter_arguments(spec: EngineSpec) -> dict[str, Any]:
    """vLLM's defaults allow one adapter in a batch, and ranks up to 16."""
    if not (count := len(spec.model.adapters)):
        return {}
    rank = max(_rank(name, folder) for name, folder in _folders(spec).items())
    allowed = next((each for each in typing.get_args(MaxLoRARanks) if each >= max(rank, 8)), rank)
    arguments: dict[str, Any] = {"max_lora_rank": allowed}
    # Without this, vLLM 0.36 leaves out an adapter's weights for the head and embeddings, and only logs it.
    if hasattr(EngineArgs, _EMBEDDINGS) and any(map(_adapts_embeddings, _folders(spec).values())):
        arguments[_EMBEDDINGS] = True
    if not current_platform.is_cpu():
        return arguments | {"max_loras": min(count, MOST_IN_A_BATCH)}
    # On a CPU, vLLM applies the adapter in its last slot to rows that have none. So that slot stays empty.
    if spec.arguments.get("max_loras", count + 1) <= count:
        raise JobError(
            f"engine.max_loras: on a CPU it must be at least {count + 1}, one more than the adapters."
        )
    return arguments | {"max_loras": count + 1}


def load_adapters(engine: LLMEngine, spec: EngineSpec) -> dict[str, LoRARequest]:
    """A broken adapter first met in mid-run would kill the engine."""
    adapters = {}
    for number, (name, folder) in enumerate(_folders(spec).items(), 1):
        adapters[name] = LoRARequest(name, number, folder)
        try:
            engine.add_lora(adapters[name])
        except Exception as error:
            raise JobError(f"model.adapters.{name}: {error}") from error
    return adapters


def _folders(spec: EngineSpec) -> dict[str, str]:
    token = spec.arguments.get("hf_token")
    return {name: adapter_folder(place, token) for name, place in spec.model.adapters.items()}


def _adapts_embeddings(folder: str) -> bool:
    try:
        with safe_open(Path(folder, "adapter_model.safetensors").expanduser(), "pt") as file:
            names = file.keys()
    except OSError, SafetensorError:  # another format may hold any weights; loading reports a broken file
        return True
    return any("lora_embedding" in name or re.search(r"(lm_head|embed\w*)\.lora_", name) for name in names)


def _rank(name: str, folder: str) -> int:
    try:
        return json.loads(Path(folder, "adapter_config.json").expanduser().read_text())["r"]
    except (FileNotFoundError, KeyError, ValueError) as error:
        raise JobError(f"model.adapters.{name}: {folder} is not a LoRA adapter ({error}).") from None

"""Say exactly which model a job means: a commit on the hub, or a fingerprint of a folder."""

import json
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import BinaryIO

from blake3 import blake3

from omni_batch.config import Job, ModelConfig, Stage
from omni_batch.errors import JobError
from omni_batch.secrets import redact

_MODEL_FILES = re.compile(r"\.(safetensors|bin|pt|pth|gguf|json|model|tiktoken|txt|jinja|py)")
_HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
_WHOLE_FILE_BYTES = 32 << 20
_SAMPLE_BYTES = 4096
_SAMPLES = 256


def pin_models(job: Job, known: Mapping[str, str]) -> tuple[Job, dict[str, str]]:
    """The job with hub models at commits, and those commits. `known` ones are not looked up again.

    A model's commit goes into `model.revision`; an adapter's id becomes `id@commit`.
    """
    commits: dict[str, str] = {}

    def commit(key: str, name: str, revision: str | None, stage: Stage) -> str | None:
        if _is_on_disk(name) or "://" in name:
            return None
        asked = f"{name}@{revision or 'main'}"
        if asked not in commits:
            commits[asked] = known.get(asked) or _resolve(key, name, revision, stage, job)
            commits[f"{name}@{commits[asked]}"] = commits[asked]
        return commits[asked]

    def pinned(stage: Stage) -> Stage:
        model = stage.model
        if model.endpoint:
            return stage
        adapters = {}
        for label, place in model.adapters.items():
            name, _, revision = (place, "", "") if _is_on_disk(place) else place.partition("@")
            found = commit(f"model.adapters.{label}", name, revision or None, stage)
            adapters[label] = f"{name}@{found}" if found else place
        model_commit = commit("model.name", model.name, model.revision, stage)
        update = {"revision": model_commit or model.revision, "adapters": adapters}
        return stage.model_copy(update={"model": model.model_copy(update=update)})

    return job.model_copy(update={"stages": [pinned(stage) for stage in job.stages]}), commits


def adapter_folder(place: str, token: str | bool | None = None) -> str:
    """A pinned adapter's folder, downloaded if need be, since vLLM takes no revision for adapters."""
    if _is_on_disk(place) or "://" in place:
        return place
    from huggingface_hub import snapshot_download

    name, _, commit = place.partition("@")
    return str(snapshot_download(name, revision=commit or None, token=token))


def model_identity(name: str, revision: str | None = None) -> str:
    """A folder is known by its contents, so that it may move or be copied to each node."""
    if not _is_on_disk(name):
        return f"{name}@{revision}" if revision else name
    path = Path(name).expanduser()
    # Numbered subfolders are sentence-transformers' modules; others, such as checkpoints, are not loaded.
    files = [path] if path.is_file() else sorted([*path.glob("*"), *path.glob("[0-9]*_*/*")])
    digest = blake3()
    for file in files:
        if file == path or (_MODEL_FILES.fullmatch(file.suffix) and file.is_file()):
            try:
                digest.update(f"{file.relative_to(path)}:{_file_digest(file)}\n".encode())
            except (OSError, ValueError) as error:
                raise JobError(f"model: cannot read {file}: {error}.") from None
    return f"files {digest.hexdigest(16)}"


def served_identity(model: ModelConfig) -> str:
    """A server's model is known by its name alone, so that the servers may change from run to run."""
    return f"served {model.name}" + (f"@{model.revision}" if model.revision else "")


def _is_on_disk(name: str) -> bool:
    """Not with `Path`, which raises for an unknown `~user` or a name that is too long."""
    return os.path.exists(os.path.expanduser(name))


def _resolve(key: str, name: str, revision: str | None, stage: Stage, job: Job) -> str:
    repository = name.partition(":")[0]  # vLLM takes `repository:quantization` for GGUF
    if not _HUB_ID.fullmatch(repository):
        raise JobError(f"{key}: there is no folder {name!r}, and that is not a hub id.")
    from huggingface_hub import HfApi  # slow to import, and a resumed job does not need it

    api = HfApi(token=stage.engine.get("hf_token"))
    try:
        found = api.resolve_revision(
            repository, revision=revision, cache_dir=stage.engine.get("download_dir")
        )
    except Exception as error:  # the hub's, its HTTP client's or its validators'
        at = f" at revision {revision!r}" if revision else ""
        cause = " ".join(str(error).split())[:300]
        message = (
            f"{key}: {name!r} is not a folder, and was not found on the hub{at} or in its cache: {cause}"
        )
        raise JobError(redact(message, job)) from None
    return str(found.resolved)


def _file_digest(path: Path) -> str:
    """Of all of a small file. Weights are sampled, since reading them all would take minutes."""
    size = path.stat().st_size
    digest = blake3(str(size).encode())
    with path.open("rb") as file:
        if size <= _WHOLE_FILE_BYTES:
            return digest.update(file.read()).hexdigest()
        offsets = _tensor_middles(file, size) if path.suffix == ".safetensors" else []
        for offset in [*offsets, *range(0, size, size // _SAMPLES), size - _SAMPLE_BYTES]:
            file.seek(offset)
            digest.update(file.read(_SAMPLE_BYTES))
    return digest.hexdigest()


def _tensor_middles(file: BinaryIO, size: int) -> list[int]:
    """A place in every tensor, so that training only a few of them is noticed."""
    header_bytes = int.from_bytes(file.read(8), "little")
    if header_bytes > size:
        raise ValueError("it is not a safetensors file")
    tensors = [
        tensor for name, tensor in json.loads(file.read(header_bytes)).items() if name != "__metadata__"
    ]
    return sorted(8 + header_bytes + sum(tensor["data_offsets"]) // 2 for tensor in tensors)

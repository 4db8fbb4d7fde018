"""Which settings decide a job's results, and what changed between two runs."""

import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from blake3 import blake3
from pydantic_core import to_jsonable_python

from omni_batch.config import Job, Stage
from omni_batch.config.engine import deciding_answers
from omni_batch.errors import JobError
from omni_batch.functions import describe
from omni_batch.plan.models import model_identity, served_identity
from omni_batch.secrets import redact_urls, redactor
from omni_batch.sources.storage import is_utf8
from omni_batch.text import visible

if TYPE_CHECKING:
    from omni_batch.sources import Source


# The first plans of format 1 do not record this.
_NOT_IN_EVERY_PLAN = ".function.dependencies"
# Releases from before growth and updates see these keys as changed settings, and so refuse the folder.
EDITION = "edition of the parts"
_ROW_ORDER = "order of the source's rows"
_FILE_ORDER = "order of the source files"
_FILE = "source file "
_SHOWN_CHARS = 120
_CHANGES_SHOWN = 12

# By key: a digest to compare, and text that is safe to store and to show.
FixedSettings = Mapping[str, list[str]]


def result_identity(job: Job, stage: Stage) -> dict[str, Any]:
    """What decides a request's answer besides its `Prompt`. `stage` is a plan's, with pinned models."""
    model = stage.model
    # In a batch file only audio lines fill `speech`, so it changes no other line's answer.
    include = [name for name in job.output.include if name != "speech" or not stage.prompt.request]
    identity: dict[str, Any] = {
        "task": stage.task,
        "model": {
            "name": served_identity(model) if model.endpoint else model_identity(model.name, model.revision),
            "adapters": {label: model_identity(place) for label, place in model.adapters.items()},
            "adapter": model.adapter,
        },
        "engine": deciding_answers(stage.engine),
        "sampling": stage.sampling,
        "embeddings": stage.embeddings,
        "prompt": stage.prompt.model_dump(
            include={"chat_template", "truncate", "language", "video_frames", "regenerate"}
        ),
        "output": {"include": sorted(include)},
    }
    # Later keys are left out where they are unset, so that earlier hashes stay valid.
    if stage.prompt.timestamps:
        identity["timestamps"] = True
    if stage.retry:
        until = stage.retry.until
        identity["retry"] = stage.retry.model_dump(exclude={"until"}) | {
            "until": until if isinstance(until, str) else describe(until, "retry.until"),
            "function": describe(stage.function, "function"),
        }
    try:
        return dict(to_jsonable_python(identity, fallback=_stable_name))
    except ValueError as error:
        raise JobError(f"engine, sampling: a value cannot be recorded: {error}.") from None


def settings(job: Job, source: Source) -> FixedSettings:
    """Everything that must stay the same for a job to be resumed."""
    values: dict[str, Any] = {
        "output": job.output.model_dump(include={"format", "keep", "include", "prefix", "conversation"}),
        "output.function": describe(job.output.function, "output.function"),
        "source": job.source.model_dump(include={"format", "subset", "split", "limit", "media_root"}),
        "stages": [stage.name for stage in job.stages],
    }
    flat = dict(_flattened(values))
    for stage in job.stages:
        described = {**result_identity(job, stage), "prompt": _prompt(stage), "output": None}
        described |= {
            "split": stage.split and stage.split.model_dump(),
            "when": stage.when,
            "gather": stage.gather or None,
            "function": describe(stage.function, "function"),
        }
        flat |= _flattened(described, _key_prefix(stage))
    for file in source.files:
        key, fingerprint = (
            _FILE + redact_urls(file.name),
            f"{file.num_rows} rows, {file.fingerprint}",
        )
        flat[key] = f"{flat[key]}; {fingerprint}" if key in flat else fingerprint
    flat[_FILE_ORDER] = _digest([redact_urls(file.name) for file in source.files])
    if source.reordering:
        flat[_ROW_ORDER] = source.reordering
    if broken := [key for key, value in flat.items() if not is_utf8(key + _text(value))]:
        raise JobError(f"{visible(broken[0])}: the text is not UTF-8.")
    hide = redactor(job)
    return {key: [_digest(value), _shown(hide(_text(value)))] for key, value in flat.items()}


def changes(before: FixedSettings, after: FixedSettings) -> list[str]:
    """A line for each difference."""
    unset = ["", "absent"]
    pairs = {key: (before.get(key, unset), after.get(key, unset)) for key in {**before, **after}}
    changed = {
        key: (old[1], new[1])
        for key, (old, new) in pairs.items()
        if old[0] != new[0] and key != EDITION and (key in before or not key.endswith(_NOT_IN_EVERY_PLAN))
    }
    if any(key.startswith(_FILE) for key in changed):
        changed.pop(_FILE_ORDER, None)
        changed.pop(_ROW_ORDER, None)
    lines = [
        f"{key}: was {old}, now {new}" if old != new else f"{key}: differs after {old}"
        for key, (old, new) in changed.items()
    ]
    more = len(lines) - _CHANGES_SHOWN
    return lines if more <= 0 else [*lines[:_CHANGES_SHOWN], f"and {more} more"]


def apart_from_rows(fixed: FixedSettings) -> FixedSettings:
    """Without the settings that change when a source grows."""
    return {
        key: value
        for key, value in fixed.items()
        if key not in (_FILE_ORDER, _ROW_ORDER, "source.limit") and not key.startswith(_FILE)
    }


def has_same_prompt(stage: Stage, before: FixedSettings) -> bool:
    """In the keys that both have. Template files are read, and the function is described, again."""
    values = _flattened(_prompt(stage), f"{_key_prefix(stage)}prompt.")
    return all(before[key][0] == _digest(value) for key, value in values if key in before)


def _key_prefix(stage: Stage) -> str:
    return f"stages.{stage.name}." if stage.name else ""


def _prompt(stage: Stage) -> dict[str, Any]:
    """With template files replaced by their text. Defaults are left out, so that new keys break no resume."""
    prompt = stage.prompt.model_dump(mode="json", exclude_defaults=True, fallback=_stable_name)
    for turn in ("system", "user"):
        if file := prompt.pop(f"{turn}_file", None):
            try:
                prompt[f"{turn}_file"] = Path(file).expanduser().read_text(encoding="utf-8")
            except (OSError, UnicodeError) as error:
                raise JobError(f"prompt.{turn}_file: cannot read {file}: {error}.") from None
    return prompt | {"function": describe(stage.prompt.function, "prompt.function")}


def _flattened(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in values.items():
        if isinstance(value, Mapping):
            yield from _flattened(value, f"{prefix}{key}.")
        elif value is not None:
            yield f"{prefix}{key}", value


def _stable_name(value: Any) -> str:
    """For Python objects among engine arguments, whose `repr` may hold an address."""
    named = value if hasattr(value, "__qualname__") else type(value)
    text = repr(value)
    return f"{named.__module__}.{named.__qualname__}" if " at 0x" in text else text


def _text(value: Any) -> str:
    number = int(value) if isinstance(value, float) and value.is_integer() else value
    return json.dumps(number, sort_keys=True, ensure_ascii=False)


def _digest(value: Any) -> str:
    return blake3(_text(value).encode()).hexdigest(12)


def _shown(text: str) -> str:
    return text if len(text) <= _SHOWN_CHARS else text[:_SHOWN_CHARS] + "..."

"""Compose a job from its file, the config groups and overrides."""

import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import yaml
from hydra import compose, initialize_config_dir
from hydra.core.config_store import ConfigStore
from hydra.core.global_hydra import GlobalHydra
from hydra.errors import HydraException, OverrideParseException
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException
from pydantic import TypeAdapter, ValidationError

from omni_batch.config.building import Export
from omni_batch.config.cluster import scheduled_shard
from omni_batch.config.schema import STAGE_KEYS, Job, Stage
from omni_batch.errors import JobError, suggest

_PACKAGE = Path(__file__).parents[1]
# A wheel carries conf/ and jobs/ inside the package; a checkout keeps them beside it.
ROOT = _PACKAGE if (_PACKAGE / "conf").is_dir() else _PACKAGE.parent

JobLike = str | os.PathLike[str] | Mapping[str, Any]


def job_files() -> dict[str, Path]:
    """The jobs that can be run by name. One in ./jobs hides a bundled one."""
    folders = (ROOT / "jobs", Path("jobs"))
    return {file.stem: file for folder in folders for file in sorted(folder.glob("*.yaml"))}


def load_command(arguments: Sequence[str]) -> Job:
    """The job of a command line, which names it with `job=`."""
    names = [argument.removeprefix("job=") for argument in arguments if argument.startswith("job=")]
    if not names:
        raise JobError(f"job: name the job to run, as job=NAME. The jobs are {', '.join(job_files())}.")
    return load_job(names[-1], [argument for argument in arguments if not argument.startswith("job=")])


def load_job(job: JobLike, arguments: Sequence[str] = (), overrides: Mapping[str, Any] | None = None) -> Job:
    """`arguments` are in Hydra's grammar. `overrides` are Python values, never parsed or interpolated."""
    # The group is merged first, yet choosing it must win over a kind that the job file names.
    kinds = [each.removeprefix("cluster=") for each in arguments if re.fullmatch(r"cluster=\w+", each)]
    overrides = {**({"cluster": kinds[-1]} if kinds else {}), **(overrides or {})}
    if isinstance(job, Mapping):
        values = _merged(_compose(None, arguments), _with_kind(job))
    else:
        values = _compose(_find(os.fspath(job)), arguments)
    for dotted, value in overrides.items():
        *parents, last = dotted.split(".")
        nested = {last: value}
        for parent in reversed(parents):
            nested = {parent: nested}
        values = _merged(_with_kind(values), _with_kind(nested))
    return _validate(_with_kind(values))


def load_exports(arguments: Sequence[str], known: Mapping[str, Export]) -> dict[str, Export]:
    """Those that `NAME.KEY=VALUE` arguments name, over the `known` ones. With no arguments, all of those."""
    given: dict[str, dict[str, Any]] = {}
    for argument in arguments:
        # A value is taken as it is, so that an expression needs only the shell's quotes.
        if not (match := re.fullmatch(r"(?:export\.)?(\w[\w-]*)\.(\w+)=(.*)", argument, re.DOTALL)):
            raise JobError(f"export: expected NAME.KEY=VALUE, such as sft.as=messages; found {argument!r}.")
        name, key, value = match.groups()
        given.setdefault(name, known[name].model_dump() if name in known else {})[key] = value or None
    if not given and not known:
        raise JobError("export: the job has no exports. Name one, as in sft.as=messages.")
    try:
        return TypeAdapter(dict[str, Export]).validate_python(given) or dict(known)
    except ValidationError as error:
        raise JobError("\n".join(_describe(problem, True) for problem in error.errors())) from None


def _with_kind(values: Mapping[str, Any]) -> dict[str, Any]:
    """`cluster: ray` is short for `cluster: {kind: ray}`."""
    kind = values.get("cluster")
    return {**values, **({"cluster": {"kind": kind}} if isinstance(kind, str) else {})}


def _find(name: str) -> Path:
    if name.endswith((".yaml", ".yml")):
        return Path(name)
    files = job_files()
    if name not in files:
        raise JobError(f"job: no job named {name!r}.{suggest(name, files)} The jobs are {', '.join(files)}.")
    return files[name]


def _compose(file: Path | None, arguments: Sequence[str]) -> dict[str, Any]:
    folder = str((file.parent if file else Path()).resolve())
    OmegaConf.register_new_resolver("job_dir", lambda: folder, replace=True)
    # The caller may be a Hydra application itself, whose state must outlive this call.
    callers, GlobalHydra.instance().hydra = GlobalHydra.instance().hydra, None
    try:
        node = OmegaConf.load(file) if file else OmegaConf.create()
        if not OmegaConf.is_dict(node):
            raise JobError(f"job: {file} must hold keys and values, not a list.")
        node = OmegaConf.create(_with_kind(OmegaConf.to_container(node)))  # type: ignore[arg-type]
        ConfigStore.instance().store(group="job", name="chosen", node=node, package="_global_")
        with initialize_config_dir(str(ROOT / "conf"), version_base="1.3"):
            config = compose("config", [_forced(argument) for argument in arguments])
        values: Any = OmegaConf.to_container(config, resolve=True, throw_on_missing=True)
        return values
    except OverrideParseException as error:
        raise JobError(
            f"cannot parse the override {error.override.lstrip('+')!r}. Write key=value, and quote text "
            "for both the shell and Hydra: \"prompt.user='{{ question }}'\"."
        ) from None
    except (
        HydraException,
        OmegaConfBaseException,
        yaml.YAMLError,
        OSError,
        ValueError,
        RecursionError,
    ) as error:
        cause = str(error.__cause__ or error).split("\nConfig search path")[0]
        raise JobError(f"job {file or ''}: {cause.strip()}") from None
    finally:
        GlobalHydra.instance().hydra = callers


def _forced(argument: str) -> str:
    """Spare users Hydra's `+`: the schema, not the job file, decides which keys exist."""
    return argument if argument.startswith(("cluster=", "~")) else "++" + argument.lstrip("+")


def _merged(base: Any, over: Any) -> Any:
    if isinstance(over, os.PathLike):
        return os.fspath(over)
    if not isinstance(over, Mapping):
        return over
    if isinstance(base, list) and all(str(key).isdigit() for key in over):
        return [_merged(item, over.get(str(index), {})) for index, item in enumerate(base)]
    base = base if isinstance(base, Mapping) else {}
    return {**base, **{key: _merged(base.get(key), value) for key, value in over.items()}}


def _validate(values: dict[str, Any]) -> Job:
    known = [*Job.model_fields, *STAGE_KEYS]
    for key in values:
        if key not in known:
            raise JobError(f"unknown key {key!r}.{suggest(str(key), known)}")
    if isinstance(source := values.get("source"), dict) and source.get("data") is not None:
        values["source"] = {**source, "path": None}
    if isinstance(run := values.get("run"), dict) and re.fullmatch(r"auto(/\d+)?", str(run.get("shard"))):
        values["run"] = {**run, "shard": scheduled_shard(run["shard"])}
    shared = {key: value for key in STAGE_KEYS if (value := values.pop(key, None)) is not None}
    stages = values.pop("stages", None)
    if stages and (
        misplaced := shared.keys() & {"prompt", "embeddings", "split", "when", "gather", "retry", "function"}
    ):
        raise JobError(f"{min(misplaced)}: a job with stages sets this in each stage.")
    if not isinstance(stages, list | None):
        raise JobError(f"stages: expected a list of mappings with the keys {', '.join(Stage.model_fields)}.")
    try:
        return Job.model_validate({**values, "stages": [_merged(shared, stage) for stage in stages or [{}]]})
    except ValidationError as error:
        problems = [_describe(problem, has_stages=bool(stages)) for problem in error.errors()]
        raise JobError("\n".join(problems)) from None


def _describe(problem: Any, has_stages: bool) -> str:
    place = problem["loc"]
    if place[:1] == ("stages",) and not has_stages:
        place = place[2:]
    key = ".".join(map(str, place)) or "job"
    if problem["type"] == "missing":
        return f"{key}: this key is required."
    if problem["type"] == "value_error":
        return f"{key}: {problem['ctx']['error']}"
    # Storage options may hold credentials.
    found = "" if "storage_options" in place else f"; found {problem['input']!r}"
    return f"{key}: {problem['msg']}{found}."

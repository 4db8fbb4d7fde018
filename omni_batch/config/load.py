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
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Quote, QuotedString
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

_SHORTHANDS = {"cluster": "kind", "model": "name", "source": "path", "output": "path"}
# A value of these keys that Hydra cannot read as one text is taken as it was typed.
_TEXT_KEY = re.compile(r"\+*(.*\.)?(prompt\.(system|user|text|text_pair|answer)|when|until|where|best)")

JobLike = str | os.PathLike[str] | Mapping[str, Any]


def job_files() -> dict[str, Path]:
    """The jobs that can be run by name. One in ./jobs hides a bundled one."""
    folders = (ROOT / "jobs", Path("jobs"))
    return {file.stem: file for folder in folders for file in sorted(folder.glob("*.yaml"))}


def load_command(arguments: Sequence[str]) -> Job:
    """The job of a command line: its overrides, over any job that `job=` or a bare file name gives."""
    names, rest, texts = [], [], {}
    for argument in arguments:
        key, has_value, value = argument.partition("=")
        if key == "job" or (not has_value and not key.startswith("~")):
            names.append(value if has_value else key)
        elif _TEXT_KEY.fullmatch(key) and not _is_one_text(argument):
            texts[key.lstrip("+")] = value[1:-1] if re.fullmatch(r"(['\"]).*\1", value, re.DOTALL) else value
        else:
            is_short = key in _SHORTHANDS and key != "cluster" and not value.startswith("{")
            rest.append(f"{key}.{_SHORTHANDS[key]}={value}" if is_short else argument)
    if len(bare := [name for name in names if name in arguments]) > 1:
        raise JobError(
            f"expected key=value, found {bare[-1]!r}. If it belongs to the value before it, quote them "
            'together: "prompt.user=Some text".'
        )
    return load_job(names[-1] if names else {}, rest, texts)


def _is_one_text(argument: str) -> bool:
    """Whether Hydra reads the value as a text, or as the null that unsets a key."""
    try:
        override = OverridesParser.create().parse_override(argument)
    except HydraException:
        return False
    return not override.is_sweep_override() and not isinstance(override.value(), list | dict)


def _with_quotes(argument: str) -> str:
    """As the shell and Hydra both need it, if the value is a text."""
    key, _, value = argument.lstrip("+").partition("=")
    quoted = QuotedString(value, Quote.double if "'" in value else Quote.single).with_quotes()
    return '"' + re.sub(r'(["\\$`])', r"\\\1", f"{key}={quoted}") + '"'


def load_job(job: JobLike, arguments: Sequence[str] = (), overrides: Mapping[str, Any] | None = None) -> Job:
    """`arguments` are in Hydra's grammar. `overrides` are Python values, never parsed or interpolated."""
    # The group is merged first, yet choosing it must win over a kind that the job file names.
    kinds = [each.removeprefix("cluster=") for each in arguments if re.fullmatch(r"cluster=\w+", each)]
    overrides = {**({"cluster": kinds[-1]} if kinds else {}), **(overrides or {})}
    if isinstance(job, Mapping):
        values = _merged(_compose(None, arguments), _in_full(job))
    else:
        values = _compose(_find(os.fspath(job)), arguments)
    for dotted, value in overrides.items():
        *parents, last = dotted.split(".")
        nested = {last: value}
        for parent in reversed(parents):
            nested = {parent: nested}
        values = _merged(_in_full(values), _in_full(nested))
    return _validate(_in_full(values))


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


def _in_full(values: Mapping[str, Any]) -> dict[str, Any]:
    """With shorthands written out: `model: NAME` is `model: {name: NAME}`."""
    full = dict(values)
    for key, inner in _SHORTHANDS.items():
        if isinstance(values.get(key), str | os.PathLike) or (
            key == "source" and isinstance(values.get(key), list)
        ):
            full[key] = {inner: values[key]}
    if isinstance(stages := values.get("stages"), list):
        full["stages"] = [_in_full(stage) if isinstance(stage, Mapping) else stage for stage in stages]
    return full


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
        node = OmegaConf.create(_in_full(OmegaConf.to_container(node)))  # type: ignore[arg-type]
        ConfigStore.instance().store(group="job", name="chosen", node=node, package="_global_")
        with initialize_config_dir(str(ROOT / "conf"), version_base="1.3"):
            config = compose("config", [_forced(argument) for argument in arguments])
        values: Any = OmegaConf.to_container(config, resolve=True, throw_on_missing=True)
        return values
    except OverrideParseException as error:
        raise JobError(
            f"cannot parse the override {error.override.lstrip('+')!r}. If its value is a text, write:\n"
            f"  {_with_quotes(error.override)}"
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

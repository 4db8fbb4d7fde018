"""Hydra's multirun: one command, a job for each combination of values, an output folder for each job."""

import re
from collections.abc import Sequence
from itertools import product

from blake3 import blake3
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException

from omni_batch.config import Job
from omni_batch.config.load import load_command
from omni_batch.errors import JobError
from omni_batch.secrets import redact

_NAME_CHARS = 100
_SHELL_TEXT = re.compile(r"(cluster\.(?:setup[.\d]*|sbatch|sbatch\.(?:export|wrap)))-.*", re.DOTALL)


def swept_jobs(arguments: Sequence[str]) -> list[Job]:
    """All are loaded, and so checked, before the first one runs."""
    choices = [_choices(argument) for argument in arguments]
    combinations = list(product(*choices))
    jobs = [load_command(combination) for combination in combinations]
    if len({(job.output.path, job.run.shard) for job in jobs}) == len(jobs):
        return jobs
    separate = []
    for job, combination in zip(jobs, combinations, strict=True):
        swept = [chosen for chosen, among in zip(combination, choices, strict=True) if len(among) > 1]
        path = f"{job.output.path.rstrip('/')}/{_folder_name(swept, job)}"
        separate.append(job.model_copy(update={"output": job.output.model_copy(update={"path": path})}))
    return separate


def _choices(argument: str) -> list[str]:
    try:
        override = OverridesParser.create().parse_override(argument)
    except HydraException:
        return [argument]  # loading it says what is wrong
    if not override.is_sweep_override():
        return [argument]
    if not override.is_discrete_sweep():
        raise JobError(
            f"{override.key_or_group}: sweep over a list of values or a range(), not {argument!r}."
        )
    values = dict.fromkeys(override.sweep_string_iterator())
    if not values:
        raise JobError(f"{override.key_or_group}: {argument!r} has no values to sweep over.")
    return [f"{override.key_or_group}={value}" for value in values]


def _folder_name(swept: list[str], job: Job) -> str:
    """With no `=`, which readers of Parquet would take for a partition column."""
    exact = "+".join(each.replace("=", "-", 1) for each in swept if not each.startswith("run.shard="))
    safe = re.sub(r"[^\w.+-]+", "_", redact(_SHELL_TEXT.sub(r"\1", exact), job), flags=re.ASCII)[:_NAME_CHARS]
    return safe if safe == exact else f"{safe}-{blake3(exact.encode()).hexdigest(4)}"

"""`run.dry_run`: the first prompts and an estimate of the job, with no weights loaded and nothing written."""

from functools import partial
from typing import Any

from omni_batch.backend.measures import Measure
from omni_batch.config import Job
from omni_batch.dry_run.estimate import estimate
from omni_batch.dry_run.format import describe
from omni_batch.dry_run.rendering import render
from omni_batch.dry_run.sample import read_sample
from omni_batch.errors import RunError
from omni_batch.export.files import check_job
from omni_batch.plan import make_plan
from omni_batch.secrets import redact_values, redactor

__all__ = ["dry_run"]


def dry_run(job: Job) -> dict[str, Any]:
    """Print the findings for people, and return them as figures. Raises JobError as a real run would.

    As in a real run, hiding credentials in what is raised is left to `run_job`.
    """
    job = job.model_copy(update={"run": job.run.model_copy(update={"dry_run": True})})
    plan = make_plan(job, partial(check_job, job))
    sample = read_sample(plan)
    findings = render(plan.job, sample)
    figures = estimate(plan, sample, findings)
    figures = redact_values(figures, redactor(job))
    print(describe(job, figures))
    if figures["error_causes"] and not any(isinstance(each, Measure) for each in findings.outcomes.values()):
        raise RunError("every row that the dry run tried is bad. The causes are above.")
    return figures

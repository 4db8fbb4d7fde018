"""What can be found wrong with a job from its source's columns alone."""

from omni_batch.columns.schema import all_stage_fields, output_schema, stage_view
from omni_batch.columns.table import OPTIONAL
from omni_batch.config import Job
from omni_batch.errors import JobError, suggest
from omni_batch.pipeline.grading import Grader
from omni_batch.pipeline.postprocess import output_function
from omni_batch.pipeline.read import prompt_builder
from omni_batch.prompts.templates import Expression
from omni_batch.reuse import check_reuse
from omni_batch.sources import Source


def check_columns(job: Job, source: Source) -> None:
    """Raise JobError if a prompt names a missing column, two output columns would share a name, or a
    function or a folder to reuse is not what it should be."""
    for name in job.output.include:
        if name not in OPTIONAL:
            raise JobError(
                f"output.include: expected {', '.join(OPTIONAL)}; found {name!r}.{suggest(name, OPTIONAL)}"
            )
    check_reuse(job)
    added = all_stage_fields(job)
    # An empty JSON file or list has no columns to check the prompts against.
    for number in range(len(job.stages) if source.num_rows or source.schema.names else 0):
        prompt_builder(job, number, source.schema)
        if job.stages[number].function or job.stages[number].retry:
            Grader(job, number, source.schema)
        if when := job.stages[number].when:
            Expression(when, "when", stage_view(job, number, source.schema, is_split=False))
    output_function(job, output_schema(job, source.schema, added))

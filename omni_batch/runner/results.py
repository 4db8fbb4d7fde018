"""Finished tasks as output rows: one for each sample of each row that waited for them."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import pyarrow as pa

from omni_batch.config import Job, Stage
from omni_batch.plan import Plan
from omni_batch.records import Filtered, Result
from omni_batch.runner.derived import Columns, with_derived
from omni_batch.schedule import Task, sampling_option
from omni_batch.secrets import redactor
from omni_batch.sinks.columns import identity_fields, output_schema, result_columns, stage_fields
from omni_batch.sinks.ledger import INDEX
from omni_batch.worker.messages import Widths

# vLLM's own limit on `n`. A row that asks for more has failed, and gets one error row.
MAX_SAMPLES = 16_384

Finished = list[tuple[Task, Result]]


def row_identities(job: Job, batch: list[Task]) -> Iterator[str]:
    names = [field.name for field in identity_fields(job)[:2]]
    carried, files, rows = None, [], []
    for task in batch:
        if task.positions and task.carried is not carried:
            carried = task.carried
            files, rows = (carried[name].to_pylist() for name in names)
        yield f"{files[task.positions[0]]}:{rows[task.positions[0]]}" if task.positions else ""


def results_table(plan: Plan, number: int, widths: Widths, finished: Finished) -> pa.Table:
    job, stage = plan.job, plan.job.stages[number]
    by_batch: dict[int, Finished] = {}
    for task, result in finished:
        by_batch.setdefault(id(task.carried), []).append((task, result))

    redact = redactor(job)
    tables, samples = [], []
    sample_numbers: list[int] = []
    for group in by_batch.values():
        positions = []
        for task, result in group:
            answers = _samples(stage, task, result, redact)
            for position in task.positions:
                positions += [position] * len(answers)
                samples += answers
                sample_numbers += range(len(answers))
        tables.append(group[0][0].carried.take(positions))

    own = result_columns(job, stage, widths, samples)
    return output_table(plan, number, pa.concat_tables(tables), sample_numbers, own)


def output_table(
    plan: Plan, number: int, carried: pa.Table, samples: list[int] | np.ndarray, own: Columns
) -> pa.Table:
    """What is committed: for each sample, its row's carried columns, its number and the stage's `own`."""
    job = plan.job
    sample = identity_fields(job)[2]
    columns = {name: carried[name] for name in carried.column_names}
    columns |= {sample.name: pa.array(samples, sample.type), **own}
    if number < len(job.stages) - 1:
        return pa.table({name: columns[name] for name in (INDEX, sample.name, *own)})
    added = [field for stage in job.stages for field in stage_fields(job, stage, Widths())]
    schema = output_schema(
        job, plan.source.schema, [field.with_type(columns[field.name].type) for field in added]
    )
    columns = with_derived(job, schema, columns)
    schema = schema.append(pa.field(INDEX, pa.int64()))
    return pa.Table.from_arrays([columns[name] for name in schema.names], schema=schema)


def _samples(stage: Stage, task: Task, result: Result, redact: Callable[[str], str]) -> list[dict[str, Any]]:
    samples = result.samples
    if result.error:
        count = sampling_option(stage, task.prompt, "n")
        # An error can quote its row, and JSON text can hold half of a surrogate pair.
        message = redact(result.error.message).encode(errors="backslashreplace").decode()
        failure = {"error": message, "error_stage": result.error.stage}
        outcome: dict[str, Any] = {"filtered": True} if isinstance(result.error, Filtered) else failure
        samples = [outcome] * (count if isinstance(count, int) and 0 < count <= MAX_SAMPLES else 1)
    for sample in samples:
        sample["request_hash"] = task.digest or None
    return samples

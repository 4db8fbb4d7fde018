"""Finished tasks as output rows: one for each sample of each row that waited for them."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import pyarrow as pa

from omni_batch.config import Job, Stage
from omni_batch.plan import Plan
from omni_batch.records import Filtered, Result
from omni_batch.runner.derived import Columns, with_derived
from omni_batch.schedule import Task, sampling_option, table_bytes
from omni_batch.secrets import redactor
from omni_batch.sinks.columns import identity_fields, output_schema, result_columns, stage_fields
from omni_batch.sinks.ledger import INDEX
from omni_batch.sinks.tables import spans_within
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


def results_tables(
    plan: Plan, number: int, widths: Widths, finished: Finished, max_bytes: int
) -> Iterator[pa.Table]:
    """The output rows, in tables of about `max_bytes` or of one input row. Each is made when asked for."""
    by_batch: dict[int, Finished] = {}
    for task, result in finished:
        by_batch.setdefault(id(task.carried), []).append((task, result))
    finished = [each for group in by_batch.values() for each in group]
    for span in spans_within(np.array([task.result_bytes for task, _ in finished]), max_bytes):
        yield from _copied_out(plan, number, widths, finished[span], max_bytes)


def _copied_out(
    plan: Plan, number: int, widths: Widths, finished: Finished, max_bytes: int
) -> Iterator[pa.Table]:
    """Each answer is converted once, and then copied for the rows that waited for it."""
    job, stage = plan.job, plan.job.stages[number]
    redact = redactor(job)
    answers = [_samples(stage, task, result, redact) for task, result in finished]
    own = pa.table(result_columns(job, stage, widths, [sample for each in answers for sample in each]))
    tasks = [task for task, _ in finished]
    tables = {id(task.carried): task.carried for task in tasks}
    row_bytes = {key: table_bytes(table) / len(table) for key, table in tables.items()}

    # For each task:
    batches = np.array([id(task.carried) for task in tasks])
    counts = np.array([len(each) for each in answers])
    firsts = np.cumsum(counts) - counts
    sizes = np.array([task.result_bytes + 1.0 for task in tasks])
    sizes = sizes * own.nbytes / sizes.sum() + counts * [row_bytes[id(task.carried)] for task in tasks]
    # For each input row:
    owners = np.repeat(np.arange(len(tasks)), [len(task.positions) for task in tasks])
    positions = np.array([position for task in tasks for position in task.positions])

    for span in spans_within(sizes[owners], max_bytes):
        # For each output row:
        rows = np.repeat(np.arange(span.start, span.stop), counts[owners[span]])
        samples = np.arange(len(rows)) - np.searchsorted(rows, rows)
        by_batch = np.split(rows, np.flatnonzero(np.diff(batches[owners[rows]])) + 1)
        carried = pa.concat_tables(tasks[owners[each[0]]].carried.take(positions[each]) for each in by_batch)
        copies = own.take(firsts[owners[rows]] + samples)
        columns = dict(zip(copies.column_names, copies.columns, strict=True))
        yield output_table(plan, number, carried, samples, columns)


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

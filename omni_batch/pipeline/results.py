"""Finished requests as output rows: one for each sample of each row that waited for them."""

from collections.abc import Callable, Iterator

import numpy as np
import pyarrow as pa

from omni_batch.backend.messages import MAX_SAMPLES, Result
from omni_batch.columns.arrays import graded_columns, result_columns
from omni_batch.columns.schema import identity_fields
from omni_batch.columns.table import Answer, Widths
from omni_batch.config import Job, Stage
from omni_batch.config.engine import whole_number
from omni_batch.pipeline.branches import BRANCH
from omni_batch.pipeline.order import Request, sampling_option, table_bytes
from omni_batch.pipeline.postprocess import Arrays, stored_message
from omni_batch.plan import Plan
from omni_batch.records import Filtered, Skipped
from omni_batch.secrets import redactor
from omni_batch.store.tables import run_positions, spans_within, take_rows

Finished = list[tuple[Request, Result]]
# For each of some samples: its row's carried columns, its number within its request, and the stage's columns.
Answered = tuple[pa.Table, np.ndarray, Arrays]


def row_identities(job: Job, batch: list[Request]) -> Iterator[str]:
    names = [field.name for field in identity_fields(job)[:2]]
    carried, identities = None, []
    for request in batch:
        if request.positions and request.carried is not carried:
            carried = request.carried
            columns = [*names, *{BRANCH} & set(carried.column_names)]
            cells = zip(*(carried[name].to_pylist() for name in columns), strict=True)
            identities = [":".join(map(str, each)) for each in cells]
        yield identities[request.positions[0]] if request.positions else ""


def results_tables(
    plan: Plan, number: int, widths: Widths, finished: Finished, max_bytes: int
) -> Iterator[Answered]:
    """The output rows, about `max_bytes` or one request's at a time. They are made when asked for."""
    by_batch: dict[int, Finished] = {}
    for request, result in finished:
        by_batch.setdefault(id(request.carried), []).append((request, result))
    finished = [each for group in by_batch.values() for each in group]
    for span in spans_within(np.array([request.result_bytes for request, _ in finished]), max_bytes):
        yield from _copied_out(plan, number, widths, finished[span], max_bytes)


def _copied_out(
    plan: Plan, number: int, widths: Widths, finished: Finished, max_bytes: int
) -> Iterator[Answered]:
    """Each answer is converted once, and then copied for the rows that waited for it."""
    job, stage = plan.job, plan.job.stages[number]
    redact = redactor(job)
    answers = [_samples(stage, request, result, redact) for request, result in finished]
    every = [sample for each in answers for sample in each]
    own = pa.table(result_columns(job, stage, widths, every) | graded_columns(job, stage, every))
    requests = [request for request, _ in finished]
    tables = {id(request.carried): request.carried for request in requests}
    row_bytes = {key: table_bytes(table) / len(table) for key, table in tables.items()}

    # For each request:
    batches = np.array([id(request.carried) for request in requests])
    counts = np.array([len(each) for each in answers])
    firsts = np.cumsum(counts) - counts
    sizes = np.array([request.result_bytes + 1.0 for request in requests])
    sizes = sizes * own.nbytes / sizes.sum() + counts * [
        row_bytes[id(request.carried)] for request in requests
    ]
    # For each input row:
    owners = np.repeat(np.arange(len(requests)), [len(request.positions) for request in requests])
    positions = np.array([position for request in requests for position in request.positions])

    for span in spans_within(sizes[owners], max_bytes):
        # For each output row:
        rows = np.repeat(np.arange(span.start, span.stop), counts[owners[span]])
        samples = run_positions(rows)
        by_batch = np.split(rows, np.flatnonzero(np.diff(batches[owners[rows]])) + 1)
        carried = pa.concat_tables(
            requests[owners[each[0]]].carried.take(positions[each]) for each in by_batch
        )
        copies = take_rows(own, firsts[owners[rows]] + samples)
        columns = dict(zip(copies.column_names, copies.columns, strict=True))
        yield carried, samples, columns


def _samples(stage: Stage, request: Request, result: Result, redact: Callable[[str], str]) -> list[Answer]:
    samples = result.samples
    if isinstance(result.error, Skipped):
        return [Answer()]
    if result.error:
        count = whole_number(sampling_option(stage, request.prompt, "n"), 1)
        message = stored_message(result.error, redact)
        is_filtered = isinstance(result.error, Filtered)
        outcome = (
            Answer(filtered=True) if is_filtered else Answer(error=message, error_stage=result.error.stage)
        )
        samples = [outcome] * (count if count <= MAX_SAMPLES else 1)
    for sample in samples:
        sample.request_hash = request.digest or None
    return samples

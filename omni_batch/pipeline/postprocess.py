"""The columns that follow from a finished row: its conversation written back, then the user's own."""

from collections.abc import Callable, Collection, Mapping

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from omni_batch.arrow.python import to_arrow, to_python
from omni_batch.columns.schema import answer_fields, function_fields, graded_fields
from omni_batch.columns.table import Widths
from omni_batch.config import Job, Stage
from omni_batch.errors import RowError
from omni_batch.functions import RowFunction
from omni_batch.prompts.rewrite import with_answers, with_room_for_calls
from omni_batch.records import Filtered
from omni_batch.secrets import redactor

CONVERSATION = "__conversation"  # the carried column that holds the conversation as it came in

Arrays = dict[str, pa.Array | pa.ChunkedArray]


def output_function(job: Job, schema: pa.Schema) -> RowFunction | None:
    """`schema` is the output's."""
    if job.output.function is None:
        return None
    own = {field.name for field in function_fields(job)}
    given = pa.schema([field for field in schema if field.name not in own])
    return RowFunction(
        job.output.function, "output.function", given, may_replace=False, timeout_s=job.run.stall_timeout_s
    )


def stored_message(error: RowError, redact: Callable[[str], str]) -> str:
    """An error can quote its row, and JSON text can hold half of a surrogate pair."""
    return redact(error.message).encode(errors="backslashreplace").decode()


def with_derived(job: Job, schema: pa.Schema, columns: Arrays) -> Arrays:
    if job.output.conversation:
        name = job.output.prefix + job.output.conversation
        conversations, refused = _written_back(job, columns)
        columns = _marked(job, columns | {name: conversations}, refused)
    if function := output_function(job, schema):
        assert job.output.function is not None
        table = pa.table({name: columns[name] for name in (*function.reads, _own(job, "error"))})
        skipped = set(np.flatnonzero(~_answered(job, columns)).tolist())
        arrays, refused = function(table, job.output.function.fields, skipped)
        added = {field.name: array for field, array in zip(function_fields(job), arrays, strict=True)}
        columns = _marked(job, columns | added, refused)
    return columns


def _written_back(job: Job, columns: Arrays) -> tuple[pa.Array, dict[int, RowError]]:
    stage = job.conversation_stage
    in_sequence = stage.prompt.regenerate == "all"
    answers = columns[job.prefix(stage) + ("answers" if in_sequence else "generation")].to_pylist()
    cells, causes = to_python(columns[CONVERSATION]), {}
    kind, calls = columns[CONVERSATION].type, [None] * len(cells)
    if stage.kind.calls_tools:
        kind, calls = with_room_for_calls(kind), columns[job.prefix(stage) + "tool_calls"].to_pylist()
    for place, is_answered in enumerate(_answered(job, columns).tolist()):
        given = answers[place] if in_sequence else [answers[place]]
        try:
            cells[place] = (
                with_answers(cells[place], given, calls[place], isinstance(kind, pa.JsonType))
                if is_answered and answers[place] is not None
                else None
            )
        except Exception as error:  # the cell may be of any shape
            cells[place], causes[place] = None, f"the cell is not a conversation: {error}"
    array, misfits = to_arrow(cells, kind)
    return array, {
        at: RowError("read", f"output.conversation: {why}") for at, why in (causes | misfits).items()
    }


def _answered(job: Job, columns: Arrays) -> np.ndarray:
    """A row that skipped the last stage counts too. It has no tokens there, and no error or mark either."""
    is_sound = np.asarray(columns[_own(job, "error")].is_null())
    is_filtered = np.asarray(columns.get(_own(job, "filtered"), False))
    return np.asarray(columns[_own(job, "num_prompt_tokens")].is_valid()) | (is_sound & ~is_filtered)


def marked(
    job: Job, stage: Stage, columns: Arrays, refused: Mapping[int, RowError], answer: Collection[str]
) -> Arrays:
    """A row that is filtered out keeps the columns of its `answer`. One that failed loses them."""
    if not refused:
        return columns
    columns, prefix = dict(columns), job.prefix(stage)
    places = range(len(columns[prefix + "error"]))
    errors = {place: error for place, error in refused.items() if not isinstance(error, Filtered)}
    if len(errors) < len(refused):
        is_filtered = pa.array([place in refused and place not in errors for place in places])
        columns[prefix + "filtered"] = pc.or_(columns[prefix + "filtered"], is_filtered)
    if errors:
        kept = pa.array([None if place in errors else place for place in places], pa.int64())
        for name in columns.keys() & {*answer} - {prefix + "filtered", prefix + "request_hash"}:
            columns[name] = columns[name].take(kept)
        redact = redactor(job)
        texts: dict[str, dict[int, str]] = {
            "error": {at: stored_message(error, redact) for at, error in errors.items()},
            "error_stage": {at: error.stage for at, error in errors.items()},
        }
        for name, by_place in texts.items():
            causes = pa.array(list(map(by_place.get, places)), pa.string())
            columns[prefix + name] = pc.coalesce(causes, columns[prefix + name])
    return columns


def _marked(job: Job, columns: Arrays, refused: Mapping[int, RowError]) -> Arrays:
    stage = job.stages[-1]
    fields = [*answer_fields(job, stage, Widths()), *graded_fields(job, stage), *function_fields(job)]
    conversation = [job.output.prefix + job.output.conversation] if job.output.conversation else []
    return marked(job, stage, columns, refused, [*(field.name for field in fields), *conversation])


def _own(job: Job, name: str) -> str:
    return job.prefix(job.stages[-1]) + name

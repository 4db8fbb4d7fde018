"""A stage's input: the source's rows that are still to do, with the earlier stages' columns beside them."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa

from omni_batch.columns.schema import identity_fields, input_names, kept_names, stage_fields
from omni_batch.columns.table import Widths
from omni_batch.config import Job
from omni_batch.errors import RowError
from omni_batch.pipeline.postprocess import CONVERSATION
from omni_batch.plan import Plan
from omni_batch.prompts import PromptBuilder
from omni_batch.records import Filtered, Prompt, Rows
from omni_batch.store.ledger import INDEX

# The columns that go on to the output, led by INDEX, and a prompt for each row.
Inputs = tuple[pa.Table, list[Prompt | RowError]]

ERROR = "__error"  # why the row cannot be read
_FILE, _ROW = "__file", "__row"
# Every part in the lookahead gets a journal file at each commit.
PARTS_IN_VIEW = 64


class StageReader:
    """Reading and prompt building are separate steps, so that rows can be reordered between them."""

    def __init__(self, plan: Plan, number: int) -> None:
        job, schema = plan.job, plan.source.schema
        self.plan, self.stage, self._number = plan, job.stages[number], number
        self.lookahead_rows = lookahead_rows(plan)
        self._builder = prompt_builder(job, number, schema)
        self.prompt_columns = list(map(_escaped, self._builder.columns))
        self._is_last = is_last = number == len(job.stages) - 1
        self._conversation = (
            job.conversation_stage.prompt.messages if is_last and job.output.conversation else None
        )
        earlier = _earlier_fields(job, number).names
        names = input_names(schema, set(earlier))  # as this stage's prompt sees them
        kept = kept_names(job, schema) if is_last else {}
        used = {*self._builder.columns, self._conversation}
        self._columns = {name: new for name, new in names.items() if new in used or name in kept}
        before = job.prefix(job.stages[number - 1]) if number else None
        outcome = [f"{before}{name}" for name in ("error_stage", "error", "filtered")]
        self._outcome = [name for name in outcome if name in earlier]
        self._earlier = [name for name in earlier if is_last or name in {*self._builder.columns, *outcome}]
        file_field, row_field, _ = identity_fields(job)
        self._identity = {INDEX: INDEX, file_field.name: _FILE, row_field.name: _ROW}
        self._carried = {
            **{new: names[name] for name, new in kept.items()},
            **{name: name for name in (earlier if is_last else ())},
        }

    def tables(self, rows: range, pending: Iterable[np.ndarray]) -> Iterator[pa.Table]:
        """The columns that the stage needs, with each row's place in the source and its `ERROR`."""
        for batch, positions in _pending_rows(
            self.plan, self._number, rows, pending, self._columns, self._earlier
        ):
            table = batch.table if len(positions) == len(batch.table) else _take(batch.table, positions)
            # As bytes, since a cause may quote text that is not valid Unicode.
            causes = {place: cause.encode(errors="surrogatepass") for place, cause in batch.errors.items()}
            errors = map(causes.get, positions.tolist())
            added = {
                INDEX: pa.array(batch.first_index + positions),
                _FILE: pa.repeat(batch.file, len(positions)),
                _ROW: pa.array(batch.first_row + positions),
                ERROR: pa.array(errors, pa.binary()) if batch.errors else pa.nulls(len(table), pa.binary()),
            }
            if table.num_columns:  # or Arrow loses the row count
                table = table.rename_columns(list(map(_escaped, table.column_names)))
            for name, column in added.items():
                table = table.append_column(name, column)
            yield table

    def inputs(self, table: pa.Table) -> Inputs:
        carried = {new: table[name] for new, name in self._identity.items()}
        errors = table[ERROR].to_pylist() if table[ERROR].null_count < len(table) else ()
        own = [name for name in table.column_names if name.startswith("___") or not name.startswith("__")]
        table = table.select(own)
        if any(name.startswith("___") for name in own):
            table = table.rename_columns([name[1:] if name.startswith("___") else name for name in own])
        refused = _unanswered(table, self._outcome) if self._number else {}
        for place, cause in enumerate(errors):
            if cause is not None:
                refused[place] = RowError("read", cause.decode(errors="surrogatepass"))
        shaped, without_prompt = self._builder.shape(table, refused)
        carried |= {new: table[name] for new, name in self._carried.items()}
        if self._conversation:
            is_own = self.plan.job.conversation_stage is self.stage
            carried[CONVERSATION] = (shaped if is_own else table)[self._conversation]
        prompts = self._builder.prompts(shaped, without_prompt)
        return pa.table(carried), prompts if self._is_last else list(map(_with_one_sample, prompts))


def read_inputs(plan: Plan, number: int, rows: range, pending: Iterable[np.ndarray]) -> Iterator[Inputs]:
    reader = StageReader(plan, number)
    return map(reader.inputs, reader.tables(rows, pending))


def lookahead_rows(plan: Plan) -> int:
    return min(plan.job.run.lookahead_rows, PARTS_IN_VIEW * plan.part_rows)


def _escaped(name: str) -> str:
    """Names that start with just two underscores are ours, while rows are reordered."""
    return f"_{name}" if name.startswith("__") else name


def _with_one_sample(prompt: Prompt | RowError) -> Prompt | RowError:
    """Later stages find a row's columns by its position."""
    if isinstance(prompt, Prompt) and (prompt.sampling or {}).get("n", 1) != 1:
        return RowError("validate", "the row sets n, which only the last stage may")
    return prompt


def _unanswered(table: pa.Table, outcome: list[str]) -> dict[int, RowError]:
    """The rows that the stage before failed on or filtered out."""
    rows = zip(*table.select(outcome).to_pydict().values(), strict=True)
    return {
        place: Filtered("function", "filtered out by an earlier stage")
        if cause is None
        else RowError(stage, cause)
        for place, (stage, cause, *filtered) in enumerate(rows)
        if cause is not None or any(filtered)
    }


def prompt_builder(job: Job, number: int, source: pa.Schema) -> PromptBuilder:
    earlier = _earlier_fields(job, number)
    names = input_names(source, set(earlier.names))
    schema = pa.schema([*(field.with_name(names[field.name]) for field in source), *earlier], source.metadata)
    stage = job.stages[number]
    return PromptBuilder(stage.prompt, schema, job.limits, job.run.stall_timeout_s, stage.kind)


def _earlier_fields(job: Job, number: int) -> pa.Schema:
    return pa.schema([field for stage in job.stages[:number] for field in stage_fields(job, stage, Widths())])


def _take(table: pa.Table, positions: np.ndarray) -> pa.Table:
    # Arrow's take loses the row count of a table with no columns.
    return table.take(positions) if table.num_columns else table.slice(0, len(positions))


def _pending_rows(
    plan: Plan,
    number: int,
    rows: range,
    pending: Iterable[np.ndarray],
    columns: Mapping[str, str],
    earlier: Sequence[str],
) -> Iterator[tuple[Rows, np.ndarray]]:
    """Batches with the positions wanted from each. One read goes on across parts, until a long gap."""
    batches: Iterator[Rows] = iter(())
    batch, end = None, 0
    for indices in pending:
        while len(indices):
            if batch is None or indices[0] - end > plan.part_rows:
                end = int(indices[0])
                batches = _side_by_side(plan, number, range(end, rows.stop), columns, earlier)
            while batch is None or indices[0] >= end:
                batch = next(batches)
                end = batch.first_index + len(batch.table)
            count = np.searchsorted(indices, end)
            yield batch, indices[:count] - batch.first_index
            indices = indices[count:]


def _side_by_side(
    plan: Plan, number: int, rows: range, columns: Mapping[str, str], earlier: Sequence[str]
) -> Iterator[Rows]:
    """`columns` maps the source's columns to the names that they are given."""
    batches = plan.source.read(rows, list(columns))
    if any(name != new for name, new in columns.items()):
        batches = (replace(each, table=each.table.rename_columns(list(columns.values()))) for each in batches)
    for before in range(number):
        names = [field.name for field in stage_fields(plan.job, plan.job.stages[before], Widths())]
        if wanted := [name for name in names if name in earlier]:
            batches = _widened(batches, plan.ledger(before).read(rows, wanted))
    return batches


def _widened(batches: Iterator[Rows], tables: Iterator[pa.Table]) -> Iterator[Rows]:
    """Cut at the borders of both, so that neither side's size limit is exceeded."""
    extra = pa.table({})
    for batch in batches:
        done = 0
        while done < len(batch.table):
            extra = extra if len(extra) else next(tables)
            count = min(len(extra), len(batch.table) - done)
            table = batch.table.slice(done, count)
            for field, column in zip(extra.schema, extra.slice(0, count).columns, strict=True):
                table = table.append_column(field, column)
            errors = {place - done: cause for place, cause in batch.errors.items()}
            yield Rows(batch.file, batch.first_row + done, batch.first_index + done, table, errors)
            extra, done = extra.slice(count), done + count

"""A stage's input: the source's rows that are still to do, with the earlier stages' columns beside them."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import chain

import numpy as np
import pyarrow as pa

from omni_batch.columns.schema import (
    earlier_fields,
    identity_fields,
    kept_names,
    piece_fields,
    stage_view,
    view_names,
)
from omni_batch.config import Job
from omni_batch.errors import RowError
from omni_batch.media.fetch import Fetcher
from omni_batch.pipeline.branches import BRANCH, BRANCHES, WHOLE, Brancher, Branches
from omni_batch.pipeline.earlier import UNFILTERED, as_earlier, earlier_tables, outcome_columns
from omni_batch.pipeline.grading import GRADED, Grader
from omni_batch.pipeline.postprocess import CONVERSATION
from omni_batch.plan import Plan
from omni_batch.prompts import PromptBuilder
from omni_batch.records import Prompt, Rows
from omni_batch.store.ledger import INDEX

# The columns that go on to the output, led by INDEX, and a prompt for each row.
Inputs = tuple[pa.Table, list[Prompt | RowError]]

ERROR = "__error"  # why the row cannot be read
_FILE, _ROW = "__file", "__row"
_PLACE = "\0place"  # of a branch's row in its table, under a name that no source has
# Every part in the lookahead gets a journal file at each commit.
PARTS_IN_VIEW = 64


class StageReader:
    """Reading and prompt building are separate steps, so that rows can be reordered between them."""

    def __init__(self, plan: Plan, number: int) -> None:
        job, schema = plan.job, plan.source.schema
        self.plan, self.stage, self._number = plan, job.stages[number], number
        self.lookahead_rows = lookahead_rows(plan)
        self._is_last = is_last = number == len(job.stages) - 1
        self._builder = prompt_builder(job.with_templates(plan.templates), number, schema)
        self._grader = Grader(job, number, schema) if self.stage.function or self.stage.retry else None
        self._conversation = (
            job.conversation_stage.prompt.messages if is_last and job.output.conversation else None
        )
        names, earlier = view_names(job, number, schema), earlier_fields(job, number).names
        kept = {new: names[name] for name, new in kept_names(job, schema).items()} if is_last else {}
        graded = {GRADED + name: name for name in self._grader.columns} if self._grader else {}
        splits = [job.stages[each].split for each in job.branching(number).split_stages]
        # Only a source's text or list goes to the output as its pieces.
        whole = {each.column for each in splits if each and (each.cuts_media or each.column in earlier)}
        used = {
            *self._builder.columns,
            self._conversation or "",
            *graded.values(),
            *set(kept.values()) - whole,
        }
        self._brancher = Brancher(job, number, schema, source_fetcher(plan).fetch, used)
        stored = kept | {name: name for name in earlier if is_last or job.branching(number).carries}
        self._keeps_whole = whole & {*stored.values()} & self._brancher.cut_columns
        self._carried = {
            new: WHOLE + name if name in self._keeps_whole else name for new, name in stored.items()
        }
        self._carried |= graded | {field.name: field.name for field in piece_fields(job, self.stage)}
        self._carried |= {name: name for name in (BRANCH, BRANCHES) if job.branching(number).has_branches}
        needed = {*used, *stored.values(), *self._brancher.columns, *outcome_columns(job, number)}
        self._columns = {name: new for name, new in names.items() if new in needed}
        self._earlier = [name for name in earlier if name in needed]
        self.prompt_columns = [_escaped(n) for n in self._builder.columns if n in {*names.values(), *earlier}]
        file_field, row_field, _ = identity_fields(job)
        self._identity = {INDEX: INDEX, file_field.name: _FILE, row_field.name: _ROW}
        self._sets_own_n = is_last or job.branching(number).multiplies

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

    def inputs(self, table: pa.Table) -> Iterator[Inputs]:
        """Of the rows of one of `tables`: a prompt for each branch. No input row is cut in two."""
        own = [name for name in table.column_names if name.startswith("___") or not name.startswith("__")]
        rows = pa.table(
            {name.removeprefix("_") if name.startswith("___") else name: table[name] for name in own}
            | {_PLACE: np.arange(len(table))}
        )
        earlier = as_earlier(self.plan.job, self._number, rows.select(self._earlier), len(rows))
        for row, cause in enumerate(table[ERROR].to_pylist() if table[ERROR].null_count < len(table) else ()):
            if cause is not None:
                error = RowError("read", cause.decode(errors="surrogatepass"))
                earlier.refused.update(dict.fromkeys(range(*earlier.starts[row : row + 2]), error))
        identity = table.select(list(self._identity.values())).rename_columns(list(self._identity))
        for branches in self._brancher(rows.drop_columns(self._earlier), earlier, self._keeps_whole):
            yield self._prompts(identity.take(branches.table[_PLACE]), branches)

    def _prompts(self, identity: pa.Table, branches: Branches) -> Inputs:
        table, present = branches.table, set(branches.table.column_names)
        shaped, without_prompt = self._builder.shape(table, branches.refused)
        carried = dict(zip(identity.column_names, identity.columns, strict=True))
        for new, name in self._carried.items():
            is_stored = not new.startswith(GRADED) and UNFILTERED + new in present
            carried[new] = table[UNFILTERED + new if is_stored else name]
        if self._conversation:
            is_own = self.plan.job.conversation_stage is self.stage
            carried[CONVERSATION] = (shaped if is_own else table)[self._conversation]
        prompts = self._builder.prompts(shaped, without_prompt)
        if branches.excerpts:
            prompts = list(map(branches.with_excerpts, prompts))
        if self._grader and self.stage.retry:
            digests = zip(prompts, self._grader.digests(table), strict=True)
            prompts = [
                replace(each, graded_on=d) if isinstance(each, Prompt) else each for each, d in digests
            ]
        return pa.table(carried), prompts if self._sets_own_n else list(map(_with_one_sample, prompts))


def read_inputs(plan: Plan, number: int, rows: range, pending: Iterable[np.ndarray]) -> Iterator[Inputs]:
    reader = StageReader(plan, number)
    return chain.from_iterable(map(reader.inputs, reader.tables(rows, pending)))


def source_fetcher(plan: Plan) -> Fetcher:
    source, config = plan.source, plan.job.source
    return Fetcher(
        source.media_root,
        source.is_remote,
        config.allowed_hosts,
        plan.job.limits,
        config.storage_options,
        config.use_proxy,
    )


def lookahead_rows(plan: Plan) -> int:
    return min(plan.job.run.lookahead_rows, PARTS_IN_VIEW * plan.part_rows)


def _escaped(name: str) -> str:
    """Names that start with just two underscores are ours, while rows are reordered."""
    return f"_{name}" if name.startswith("__") else name


def _with_one_sample(prompt: Prompt | RowError) -> Prompt | RowError:
    """Later stages find a row's columns by its position."""
    if isinstance(prompt, Prompt) and (prompt.sampling or {}).get("n", 1) != 1:
        return RowError(
            "validate", "the row sets n. Before the last stage, the job's own sampling.n must be above 1."
        )
    return prompt


def prompt_builder(job: Job, number: int, source: pa.Schema) -> PromptBuilder:
    stage, view = job.stages[number], stage_view(job, number, source)
    return PromptBuilder(stage.prompt, view, job.limits, job.run.stall_timeout_s, stage.kind)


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
    for tables in earlier_tables(plan, number, rows, earlier):
        batches = _widened(batches, tables)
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

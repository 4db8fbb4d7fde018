"""What the earlier stages made of some input rows, as the next stage takes it."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from omni_batch.columns.schema import earlier_fields, stage_fields
from omni_batch.columns.table import Widths
from omni_batch.config import Job
from omni_batch.errors import RowError
from omni_batch.plan import Plan
from omni_batch.records import Filtered
from omni_batch.store.tables import INDEX, indices, run_positions

UNFILTERED = "__unfiltered_"  # before the name of a gathered column, for its list with nothing left out


class Earlier(NamedTuple):
    table: pa.Table
    starts: np.ndarray  # where each input row's rows begin in `table`, and where the last one's end
    refused: dict[int, RowError]  # by position in `table`


def earlier_tables(plan: Plan, number: int, rows: range, names: Sequence[str]) -> list[Iterator[pa.Table]]:
    """Streams with a row for each input row. After a stage that multiplies rows, each cell is a list."""
    job = plan.job
    if number and job.branching(number - 1).carries:
        if job.branching(number).follows_branches:
            return [map(_as_lists, plan.ledger(number - 1).read(rows, [INDEX, *names]))]
        return [plan.ledger(number - 1).read(rows, names)]
    streams = []
    for before in range(number):
        own = {field.name for field in stage_fields(job, job.stages[before], Widths())}
        if wanted := [name for name in names if name in own]:
            streams.append(plan.ledger(before).read(rows, wanted))
    return streams


def outcome_columns(job: Job, number: int) -> list[str]:
    """Those that say whether the stage before failed on a row, or filtered it out."""
    if not number:
        return []
    prefix, present = job.branching(number - 1).prefix, earlier_fields(job, number).names
    return [prefix + name for name in ("error_stage", "error", "filtered") if prefix + name in present]


def as_earlier(job: Job, number: int, table: pa.Table, num_rows: int) -> Earlier:
    """`table` has the columns of `earlier_tables`."""
    outcome, one_each = outcome_columns(job, number), np.arange(num_rows + 1)
    if not job.branching(number).follows_branches:
        return Earlier(table, one_each, _unanswered(table.select(outcome)))
    lists = {name: table[name].combine_chunks() for name in table.column_names}
    starts = np.cumsum([0, *lists[outcome[0]].value_lengths().to_numpy()])
    flat = pa.table({name: column.flatten() for name, column in lists.items()})
    earlier = Earlier(flat, starts, _unanswered(flat.select(outcome)))
    return _gathered(job, number, earlier) if job.stages[number].gather else earlier


def _gathered(job: Job, number: int, earlier: Earlier) -> Earlier:
    """The prompt's lists leave out what a function filtered out, and the output's do not."""
    flat, starts, refused = earlier
    is_kept = np.ones(len(flat), bool)
    failed: dict[int, RowError] = {}
    for place, error in refused.items():
        row = int(np.searchsorted(starts, place, "right")) - 1
        if isinstance(error, Filtered):
            is_kept[place] = False
        elif row not in failed:  # an answer about the rest would pass for one about the whole
            failed[row] = RowError(
                error.stage, f"item {place - starts[row]} of those to gather failed: {error}"
            )
    kept_starts = np.cumsum([0, *is_kept])[starts]
    emptied = np.flatnonzero(np.diff(kept_starts) == 0).tolist()
    before, after, columns = earlier_fields(job, number, is_gathered=False), earlier_fields(job, number), {}
    for name in flat.column_names:
        column = flat[name].combine_chunks()
        if before.field(name).type == after.field(name).type:  # from before the row was multiplied
            columns[name] = columns[UNFILTERED + name] = column.take(starts[:-1])
        else:
            columns[name] = _lists(kept_starts, column.filter(is_kept))
            columns[UNFILTERED + name] = _lists(starts, column)
    filtered = dict.fromkeys(emptied, Filtered("function", "filtered out by an earlier stage"))
    return Earlier(pa.table(columns), np.arange(len(starts)), {**filtered, **failed})


def _as_lists(table: pa.Table) -> pa.Table:
    starts = np.append(np.flatnonzero(run_positions(indices(table)) == 0), len(table))
    table = table.drop_columns(INDEX)
    return pa.table({name: _lists(starts, table[name].combine_chunks()) for name in table.column_names})


def _lists(starts: np.ndarray, values: pa.Array) -> pa.Array:
    return pa.ListArray.from_arrays(pa.array(starts, pa.int32()), values)


def _unanswered(outcomes: pa.Table) -> dict[int, RowError]:
    rows = zip(*outcomes.to_pydict().values(), strict=True)
    return {
        place: Filtered("function", "filtered out by an earlier stage")
        if cause is None
        else RowError(stage, cause)
        for place, (stage, cause, *filtered) in enumerate(rows)
        if cause is not None or any(filtered)
    }

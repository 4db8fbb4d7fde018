"""Counts of rows that are no errors and yet are not all that was asked for.

Each part's columns are read once. Its counts are then kept in the name of an empty file, as a tally's are.
"""

from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from omni_batch.columns.schema import stage_fields
from omni_batch.columns.table import Widths
from omni_batch.config import Job
from omni_batch.plan import Plan
from omni_batch.store.layout import FLAGS, overlap
from omni_batch.store.stage import Extent
from omni_batch.store.tables import INDEX


class Flags(NamedTuple):
    filtered: int = 0  # input rows, as are truncated ones
    truncated: int = 0
    unparsed: int = 0  # answers, over all stages


def count_flags(plan: Plan, readable: range) -> Flags:
    """Over the sealed parts that were counted before, or that hold some of `readable`."""
    job = plan.job
    present = {field.name for stage in job.stages for field in stage_fields(job, stage, Widths())}
    prefixes = {
        name: [job.prefix(stage) for stage in job.stages if job.prefix(stage) + name in present]
        for name in ("filtered", "truncated", "parsed")
    }
    columns = [prefix + name for name, found in prefixes.items() for prefix in found]
    columns += [prefix + name for prefix in prefixes["parsed"] for name in ("generation", "request_hash")]
    if not columns:
        return Flags()
    store = plan.store(len(job.stages) - 1)
    known = dict(name.rsplit(".", 1) for name in plan.folder.sizes(FLAGS))

    def count(extent: Extent) -> Flags:
        if extent.part is None:
            return Flags()
        # A retry that changes a part changes its tally's name.
        key = extent.part.tally and extent.part.tally.name.rpartition("/")[2]
        if key in known:
            return Flags(*map(int, known[key].split("_")))
        if not overlap(extent.rows, readable):
            return Flags()
        flags = _flags_of(job, store.parts.read(extent.part, columns), prefixes)
        if key:
            plan.folder.write(f"{FLAGS}/{key}.{'_'.join(map(str, flags))}", b"")
        return flags

    extents = store.extents(range(plan.source.num_rows))
    return Flags(
        *map(sum, zip(*(each for extent in extents for each in store.examine(extent, count)), strict=True))
    )


def _flags_of(job: Job, table: pa.Table, prefixes: dict[str, list[str]]) -> Flags:
    def rows_with(name: str) -> int:
        found = [_flat(table, [prefix + name]) for prefix in prefixes[name]]
        return len({row for each in found for row in each.filter(each.column(1))[INDEX].to_pylist()})

    def unparsed(prefix: str) -> int:
        flat = _flat(table, [prefix + name for name in ("parsed", "generation", "request_hash")])
        is_null = pc.equal(pc.utf8_trim_whitespace(flat.column(2)), "null")
        answers = flat.filter(pc.and_(flat.column(1).is_null(), pc.invert(is_null))).select([0, 2, 3])
        later = job.stages[[job.prefix(stage) for stage in job.stages].index(prefix) + 1 :]
        if any(stage.split or stage.sampling.get("n", 1) != 1 for stage in later):  # which repeat the answer
            answers = answers.group_by(answers.column_names).aggregate([])
        return len(answers)

    return Flags(rows_with("filtered"), rows_with("truncated"), sum(map(unparsed, prefixes["parsed"])))


def _flat(table: pa.Table, names: list[str]) -> pa.Table:
    """INDEX and these columns of one stage, with any lists that a gather made of them taken apart again."""
    table = table.select([INDEX, *names])
    while pa.types.is_list(table.columns[-1].type):
        rows = table[INDEX].take(pc.list_parent_indices(table.columns[-1]))
        table = pa.table([rows, *map(pc.list_flatten, table.columns[1:])], table.column_names)
    return table

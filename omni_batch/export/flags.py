"""Counts of rows that are no errors and yet are not all that was asked for.

Each part's columns are read once. Its counts are then kept in the name of an empty file, as a tally's are.
"""

from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from omni_batch.columns.schema import stage_fields
from omni_batch.columns.table import Widths
from omni_batch.plan import Plan
from omni_batch.store.layout import FLAGS, overlap
from omni_batch.store.stage import Extent
from omni_batch.store.tables import ColumnNames, indices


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
    columns += [prefix + "generation" for prefix in prefixes["parsed"]]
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
        flags = _flags_of(store.parts.read(extent.part, columns), prefixes, store.columns)
        if key:
            plan.folder.write(f"{FLAGS}/{key}.{'_'.join(map(str, flags))}", b"")
        return flags

    extents = store.extents(range(plan.source.num_rows))
    return Flags(
        *map(sum, zip(*(each for extent in extents for each in store.examine(extent, count)), strict=True))
    )


def _flags_of(table: pa.Table, prefixes: dict[str, list[str]], last: ColumnNames) -> Flags:
    def rows_with(name: str) -> int:
        flagged = [table[prefix + name].fill_null(False).to_numpy() for prefix in prefixes[name]]
        return len(np.unique(indices(table)[np.any(flagged, axis=0)])) if flagged else 0

    def unparsed(prefix: str) -> int:
        # An earlier stage's one answer is repeated beside each sample of the last.
        is_own = (last.samples(table) == 0) | (prefix == last.prefix)
        answers = table[prefix + "generation"].filter(table[prefix + "parsed"].is_null().to_numpy() & is_own)
        return int(pc.sum(pc.not_equal(pc.utf8_trim_whitespace(answers), "null"), min_count=0).as_py())

    return Flags(rows_with("filtered"), rows_with("truncated"), sum(map(unparsed, prefixes["parsed"])))

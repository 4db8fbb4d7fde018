"""The old answers that `run.update` must not delete: those of rows that nobody edited or removed."""

from collections import Counter

import pyarrow as pa
import pyarrow.compute as pc

from omni_batch.errors import JobError, RunError
from omni_batch.io.folder import Folder
from omni_batch.plan.plan import Plan
from omni_batch.plan.record import Resolved, StoredPlan, read_plan
from omni_batch.plan.stored import StoredJob
from omni_batch.plan.update import is_being_applied
from omni_batch.store.stage import Extent

_PLACE = ["source_file", "source_row"]
_OUTCOME = ["request_hash", "error_stage", "error"]
_SCHEMA = pa.schema(dict.fromkeys(_PLACE + _OUTCOME, pa.large_string()) | {"source_row": pa.int64()})


def check_rows_remain(output: Folder, stored: StoredPlan, found: Resolved) -> None:
    """Raise `JobError` if the update would cut the output short, or empty it."""
    limit, rows = found.job.source.limit, stored["rows"]
    if limit is not None and limit < rows:
        cause = f"source.limit={limit} is less than the {rows:,} rows in {output}"
    elif not found.source.num_rows:
        cause = f"the source has no rows, and {output} has {rows:,}"
    else:
        return
    raise JobError(
        f"run.update: {cause}, so answers would be deleted. Choose another output.path, or set "
        "run.overwrite=true in place of run.update to start over."
    )


def check_rows_were_read(plan: Plan) -> None:
    """Raise `RunError` if this complete update has read errors where the output may have answers."""
    if not plan.ledger(len(plan.job.stages) - 1).progress().errors:
        return
    unread = _newly_unread(plan)
    if len(unread) and not is_being_applied(plan.output, plan.edition):  # by another shard, meanwhile
        first, count = unread.slice(0, 1).to_pylist()[0], len(unread.group_by(_PLACE).aggregate([]))
        raise RunError(
            f"run.update: cannot read {count:,} row(s) that may have answers in {plan.output}, so the update "
            f"has not replaced them. The first is {first['source_file']}, row {first['source_row']}: "
            f"{first['error']}\nFix or remove those rows, and run again with run.retry_errors=true. To "
            f"accept the errors, write to another output.path with run.reuse={plan.output}."
        )


def _newly_unread(plan: Plan) -> pa.Table:
    """A row that cannot be read has no hash, so it is known by its place, and only if no row has moved."""
    new = _outcomes(plan.folder)
    if not len(unread := _read_errors(new)):
        return unread
    old = _outcomes(plan.output)
    added = Counter(unread["error"].to_pylist()) - Counter(_read_errors(old)["error"].to_pylist())
    unread = unread.filter(pc.is_in(unread["error"], pa.array(added, pa.large_string())))
    answered = old.filter(pc.field("error").is_null() & pc.field("request_hash").is_valid())
    kept = answered.join(new.select(["request_hash"]), "request_hash", join_type="left semi")
    if len(kept) == len(answered):
        return unread.slice(0, 0)
    if len(kept.join(new, [*_PLACE, "request_hash"], join_type="left anti")):
        return unread
    return unread.join(answered, _PLACE, join_type="left semi").sort_by([(n, "ascending") for n in _PLACE])


def _read_errors(outcomes: pa.Table) -> pa.Table:
    return outcomes.filter(pc.field("error_stage") == "read")


def _outcomes(folder: Folder) -> pa.Table:
    """The place and outcome of each committed output row."""
    if not (record := read_plan(folder)):  # another shard has moved the update into place
        return _SCHEMA.empty_table()
    store, prefix = StoredJob(folder, record).store(-1), record["job"]["output"]["prefix"]
    names = [*(prefix + name for name in _PLACE), *(store.columns.prefix + name for name in _OUTCOME)]

    def read(extent: Extent) -> pa.Table:
        if not extent.part and not extent.segments:
            return _SCHEMA.empty_table()
        table = store.parts.read(extent.part, names) if extent.part else store.unsealed(extent)
        return table.select(names).rename_columns(_SCHEMA.names).cast(_SCHEMA)

    extents = store.extents(range(record["rows"]))
    return pa.concat_tables([_SCHEMA.empty_table(), *(t for e in extents for t in store.examine(e, read))])

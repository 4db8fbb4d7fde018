"""Time planning, resuming and progress for a billion rows in 10,000 files over 1,000 shards.

Only metadata is real: the source is a list of files, and parts and segments are empty files with true names.
"""

import resource
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import pyarrow as pa

from omni_batch.config import Job
from omni_batch.export.summary import record_run
from omni_batch.plan import Plan, make_plan
from omni_batch.sources import SourceFile
from omni_batch.store.layout import DATA, STAGES, span_name

ROWS, FILES, SHARDS = 10**9, 10_000, 1000
SEGMENTS_PER_SHARD = 16


def synthetic_source() -> SimpleNamespace:
    files = [SourceFile(f"train-{n:05}.parquet", ROWS // FILES, 50 << 20, f"{n:032x}") for n in range(FILES)]
    snapshot = {
        "files": [{"name": f.name, "fingerprint": f.fingerprint, "num_rows": f.num_rows} for f in files]
    }
    schema = pa.schema({"text": pa.string()})
    return SimpleNamespace(
        skipped={"count": 0, "examples": []},
        files=files,
        num_rows=ROWS,
        schema=schema,
        format="parquet",
        revision=None,
        snapshot=lambda: snapshot,
    )


def touch(plan: Plan, name: str) -> None:
    path = Path(plan.folder.url, name)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.touch()


def counts(rows: range) -> str:
    return f"{len(rows)}_0_{len(rows)}_{100 * len(rows)}_{50 * len(rows)}_0"


def seal(plan: Plan, rows: range) -> None:
    for start in rows[:: plan.part_rows]:
        part = range(start, start + plan.part_rows)
        touch(plan, f"{DATA}/part-{span_name(part)}.parquet")
        touch(plan, f"{STAGES}/0/tallies/{span_name(part)}.{counts(part)}.0")


def journal(plan: Plan, rows: range) -> None:
    for start in rows[::100][:SEGMENTS_PER_SHARD]:
        segment = range(start, start + 100)
        touch(plan, f"{STAGES}/0/journal/{span_name(segment)}.{counts(segment)}.0.0.synthetic")


def resume(plan: Plan, rows: range) -> int:
    ledger = plan.ledger(0)
    with plan.lease(rows), ledger.writer(rows):
        return sum(map(len, ledger.pending(rows)))


def timed(label: str, action: Callable[[], object]) -> None:
    start = time.perf_counter()
    result = action()
    print(f"{label:<48}{time.perf_counter() - start:6.2f} s  {result}")


def main(root: Path) -> None:
    (root / "model").mkdir()
    stage = {"model": {"name": str(root / "model")}, "prompt": {"user": "{{ text }}"}}
    output = {"path": str(root / "out"), "part_rows": 50_000}
    job = Job.model_validate({"source": {"path": "synthetic"}, "stages": [stage], "output": output})
    shards = [range(ROWS * n // SHARDS, ROWS * (n + 1) // SHARDS) for n in range(SHARDS)]

    timed("plan", lambda: make_plan(job, lambda source: None).part_rows)
    timed("take up the stored plan", lambda: make_plan(job, lambda source: None).part_rows)
    plan = make_plan(job, lambda source: None)
    for shard in shards:
        seal(plan, shard[: len(shard) // 2])
    timed("half done: one shard finds its rows", lambda: resume(plan, shards[500]))
    timed("half done: one runner finds all rows", lambda: resume(plan, range(ROWS)))
    for shard in shards:
        journal(plan, shard[len(shard) // 2 :])
    timed("half done: progress, with 16,000 segments", lambda: plan.ledger(0).progress().rows)
    plan.folder.delete([f"{STAGES}/0/journal/{name}" for name in plan.folder.sizes(f"{STAGES}/0/journal")])
    seal(plan, range(ROWS))
    timed("complete: progress, with 20,000 parts", lambda: plan.ledger(0).progress().rows)
    timed("complete: summary", lambda: record_run(plan, shards[0], {"status": "complete"})["status"])
    print(f"peak memory {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10} MB")


if __name__ == "__main__":
    with (
        tempfile.TemporaryDirectory() as folder,
        patch("omni_batch.plan.make.open_source", return_value=synthetic_source()),
    ):
        main(Path(folder))

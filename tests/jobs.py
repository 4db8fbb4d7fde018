"""A small job with a stand-in for the model, whose right output is known."""

import random
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from omni_batch.config import Job
from omni_batch.plan import make_plan
from omni_batch.store.ledger import INDEX

SCHEMA = pa.schema(
    {
        INDEX: pa.int64(),
        "id": pa.int64(),
        "sample": pa.int32(),
        "generation": pa.string(),
        "finish_reason": pa.string(),
        "num_prompt_tokens": pa.int32(),
        "num_output_tokens": pa.int32(),
        "error": pa.string(),
        "error_stage": pa.string(),
        "vector": pa.list_(pa.float16(), 2),
    }
)


def make_job(root: Path, rows=24, *, source=None, output=None, run=None, stages=None, **stage) -> Job:
    """The source and the model under `root` are made on first use."""
    if not (root / "model").exists():
        (root / "model").mkdir(parents=True)
        (root / "model/config.json").write_text("{}")
        pq.write_table(pa.table({"id": pa.array(range(rows), pa.int64())}), root / "in.parquet")
    stage = {"model": {"name": str(root / "model")}, "prompt": {"user": "{{ id }}"}, **stage}
    return Job.model_validate(
        {
            "source": {"path": str(root / "in.parquet"), **(source or {})},
            "stages": [{**stage, "name": name} for name in stages or [""]],
            "output": {"path": str(root / "out"), "part_rows": 10, **(output or {})},
            "run": run or {},
        }
    )


def planned(root: Path, rows=24, **settings):
    return make_plan(make_job(root, rows, **settings), lambda source: None)


def answers(indices, failing=(), samples=1, tag="") -> pa.Table:
    def row(index, sample):
        known = {INDEX: index, "id": index, "sample": sample}
        if index in failing:
            return {**known, "error": f"cannot decode '{index}.jpg'", "error_stage": "decode"}
        return {
            **known,
            "generation": f"{tag}{index}.{sample}",
            "finish_reason": "length" if index % 4 == 0 else "stop",
            "num_prompt_tokens": 7,
            "num_output_tokens": 3,
            "vector": [index % 100, sample],
        }

    return pa.Table.from_pylist([row(int(i), s) for i in indices for s in reversed(range(samples))], SCHEMA)


def expected(rows, failing=(), samples=1) -> list[dict]:
    table = answers(range(rows), failing, samples).sort_by([(INDEX, "ascending"), ("sample", "ascending")])
    return table.drop_columns(INDEX).to_pylist()


def pending(ledger, rows, retry_errors=False) -> list[int]:
    return np.concatenate([[], *ledger.pending(rows, retry_errors)]).astype(int).tolist()


def work(plan, rows=None, failing=(), samples=1, retry_errors=False) -> list[int]:
    """Do a range as a runner would, out of order. Returns the rows that it had to compute."""
    rows = range(plan.source.num_rows) if rows is None else rows
    ledger = plan.ledger(len(plan.job.stages) - 1)
    with ledger.writer(rows, retry_errors) as writer:
        todo = pending(ledger, rows, retry_errors)
        shuffled = random.Random(0).sample(todo, len(todo))
        for start in range(0, len(todo), 5):
            writer.add(answers(shuffled[start : start + 5], failing, samples))
    return todo


def output(plan) -> list[dict]:
    """What a reader who knows nothing of the ledger finds in data/."""
    rows = []
    for name in plan.folder.sizes("data"):
        file = pa.BufferReader(plan.folder.read(f"data/{name}"))
        rows += (
            pq.read_table(file) if name.endswith(".parquet") else pa.ipc.open_file(file).read_all()
        ).to_pylist()
    return rows


def segments(plan) -> list[str]:
    return list(plan.folder.sizes(f".omni_batch/stages/{len(plan.job.stages) - 1}/journal"))


def shards(total, count) -> list[range]:
    return [range(total * n // count, total * (n + 1) // count) for n in range(count)]


def flush(writer):
    """Wait until all rows added so far are durable."""
    with writer._changed:
        writer._hurry = True
        writer._changed.notify_all()
        writer._changed.wait_for(lambda: writer._failure or not writer._unwritten_bytes)
        writer._raise_failure()

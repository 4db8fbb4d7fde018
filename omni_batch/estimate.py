"""`run.estimate`: run a random sample for real, and project the whole job from it."""

import io
import math
import random
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from typing import Any, cast

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from tqdm import tqdm

from omni_batch.cluster.units import FEWEST_CPU_ROWS, FEWEST_GPU_ROWS
from omni_batch.config import Job
from omni_batch.config.engine import whole_number
from omni_batch.errors import JobError
from omni_batch.export.files import check_job
from omni_batch.hardware import engine_runs_on_cpu
from omni_batch.plan import Plan, make_plan
from omni_batch.plan.record import encoded, read_plan
from omni_batch.records import Rows
from omni_batch.runner.log import Log
from omni_batch.runner.rows import run_rows
from omni_batch.runner.shared_meter import SharedMeter
from omni_batch.secrets import redacting
from omni_batch.signals import stoppable
from omni_batch.sources import Source
from omni_batch.store.layout import PLAN
from omni_batch.store.tables import indices
from omni_batch.terminal import best_effort_output

_STANDARD_ERRORS = 3  # lengths have heavy tails, whose spread a small sample understates
# Rows that are rendered while the model loads cost the sample no time, and the job's later rows do.
_SLOWER_AT_MOST = 1.5
_SAME_PAGE_ROWS = 8192  # reading on to a row this near is cheaper than starting again at it


class _Sample:
    """Some rows of a source, as a source of their own."""

    def __init__(self, source: Source, rows: list[int]) -> None:
        self._source, self._rows, self.num_rows = source, np.array(rows), len(rows)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._source, name)

    def read(self, rows: range, columns: Sequence[str] | None = None) -> Iterator[Rows]:
        wanted, index = self._rows[rows.start : rows.stop], rows.start
        for run in np.split(wanted, np.flatnonzero(np.diff(wanted) > _SAME_PAGE_ROWS) + 1) if rows else ():
            for batch in self._source.read(range(run[0], run[-1] + 1), columns):
                places = run[(run >= batch.first_index) & (run < batch.first_index + len(batch.table))]
                for place in (places - batch.first_index).tolist():
                    errors = {0: batch.errors[place]} if place in batch.errors else {}
                    table = batch.table.take([place]) if batch.table.num_columns else batch.table.slice(0, 1)
                    yield Rows(batch.file, batch.first_row + place, index, table, errors)
                    index += 1


def estimate(job: Job) -> dict[str, Any]:
    """Print the projection for people, and return it as figures. The job's output folder is not touched."""
    with (
        tempfile.TemporaryDirectory(prefix="omni_batch-") as folder,
        redacting(job),
        best_effort_output(),
        stoppable(),
    ):
        output = job.output.model_copy(update={"path": folder, "storage_options": {}})
        run = job.run.model_copy(update={"reuse": [], "shard": "0/1", "max_error_rate": 1, "update": False})
        trial = job.model_copy(update={"output": output, "run": run})
        plan = make_plan(trial, partial(check_job, trial))
        if not (total := plan.source.num_rows):
            raise JobError("run.estimate: the source has no rows.")
        drawn = sorted(random.Random(0).sample(range(total), min(job.run.estimate or 1, total)))
        plan = replace(plan, source=cast(Source, _Sample(plan.source, drawn)))
        plan.folder.write(PLAN, encoded((read_plan(plan.folder) or {}) | {"rows": len(drawn)}))
        with closing(SharedMeter()) as meter, closing(Log(plan)) as log:
            run_rows(plan, [range(len(drawn))], meter, log)
        figures = _projected(plan, total, meter.figures())
        print(_described(figures))
    return figures


def _projected(plan: Plan, total: int, measured: dict[str, Any]) -> dict[str, Any]:
    size = plan.source.num_rows
    prompt, output = np.zeros(size), np.zeros(size)
    for number in range(len(plan.job.stages)):
        store = plan.store(number)
        outcomes = pa.concat_tables(map(store.outcomes, store.extents(range(size))))
        # A row's prompt tokens stand beside each of its samples.
        np.add.at(output, indices(outcomes), outcomes["num_output_tokens"].fill_null(0).to_numpy())
        _, firsts = np.unique(indices(outcomes), return_index=True)
        prompt += outcomes["num_prompt_tokens"].fill_null(0).to_numpy()[firsts]
    failed = np.zeros(size)
    failed[indices(outcomes.filter(outcomes["error"].is_valid()))] = 1

    def scaled(
        values: np.ndarray, factor: float = 1, lower: float = 1, higher: float = 1
    ) -> dict[str, float]:
        error = _STANDARD_ERRORS * values.std() * math.sqrt((1 - size / total) / max(size - 1, 1))
        low, high = max(values.mean() - error, 0) * lower, (values.mean() + error) * higher
        return {
            key: float(each * total * factor)
            for key, each in (("low", low), ("likely", values.mean()), ("high", high))
        }

    tokens, engine = prompt + output + 1, measured["engine"]
    usual = FEWEST_CPU_ROWS if engine_runs_on_cpu() else FEWEST_GPU_ROWS  # what an engine runs at once
    full = max(whole_number(stage.engine.get("max_num_seqs"), usual) for stage in plan.job.stages)
    # At best, a step of a full batch takes no longer than one of the sample's.
    filled = min((engine["mean_batch_size"] or full) / full, 1) if size < total else 1
    hours = measured["timings"]["compute_s"] / 3600 / tokens.sum()
    num_bytes, least = _stored_bytes(plan)
    return {
        "status": "estimate",
        "rows": total,
        "rows_run": size,
        "rows_failed": scaled(failed),
        "prompt_tokens": scaled(prompt),
        "output_tokens": scaled(output),
        "hours": scaled(tokens, hours, filled / _SLOWER_AT_MOST, _SLOWER_AT_MOST),
        "startup_s": measured["timings"]["startup_s"],
        "output_bytes": scaled(tokens, num_bytes / tokens.sum(), least, 1.25),
    }


def _stored_bytes(plan: Plan) -> tuple[int, float]:
    """The size of the sample's output, less the files' fixed cost, and the share of it that may be left
    when there are more rows to compress together."""
    ledger = plan.ledger(len(plan.job.stages) - 1)
    table = pa.concat_tables(ledger.read(range(plan.source.num_rows)))
    if plan.job.output.format == "arrow":
        return table.nbytes, 0.8

    def size(rows: pa.Table) -> int:
        pq.write_table(rows, file := io.BytesIO(), compression="zstd")
        return file.getbuffer().nbytes

    return size(table) - size(table.slice(0, 1)) * (len(table) > 1), 0.4


def _described(figures: dict[str, Any]) -> str:
    def line(name: str, key: str, shown: Any) -> str:
        low, likely, high = (shown(figures[key][each]) for each in ("low", "likely", "high"))
        return f"  {name:<15}{likely}" + (f" ({low} to {high})" if low != high else "")

    def number(value: float) -> str:
        return f"{float(f'{value:.3g}'):,.0f}"

    return "\n".join(
        [
            f"For all {figures['rows']:,} rows, from {figures['rows_run']:,} drawn at random:",
            line("prompt tokens", "prompt_tokens", number),
            line("output tokens", "output_tokens", number),
            line("failed rows", "rows_failed", number),
            line("time", "hours", lambda hours: tqdm.format_interval(3600 * hours)),
            line("output size", "output_bytes", lambda size: tqdm.format_sizeof(size, "B")),
            f"The time is for one engine, after {figures['startup_s']:.0f} s of start-up. It leaves out what "
            "run.reuse and shared work save.",
        ]
    )

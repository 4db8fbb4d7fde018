"""How a job stands, from its output folder alone. Nothing is written, and no source or model is opened."""

import json
import time
from collections.abc import Iterable, Mapping
from types import SimpleNamespace
from typing import Any, cast

from tqdm import tqdm

from omni_batch.config import Job, OutputConfig, RunConfig, Stage
from omni_batch.errors import JobError
from omni_batch.plan import Plan
from omni_batch.plan.make import read_plan
from omni_batch.secrets import redact_values, storage_redactor
from omni_batch.sinks.folder import Folder
from omni_batch.sinks.layout import EVERY_ROW, FORMAT_VERSION, SUMMARY
from omni_batch.sinks.lease import Holder, leases
from omni_batch.sinks.ledger import Ledger
from omni_batch.sinks.store import Store
from omni_batch.sinks.summary import summarised_errors
from omni_batch.sources import Source
from omni_batch.text import visible

_LINES_SHOWN = 10


def job_status(path: str, storage_options: Mapping[str, Any] | None = None) -> dict[str, Any]:
    plan = _stored_plan(Folder(path, storage_options))
    job, total = plan.job, plan.source.num_rows
    holders = [holder for holder in leases(plan.folder) if holder.rows != EVERY_ROW]
    ledgers = [Ledger(plan, number) for number in range(len(job.stages))]
    stages = [ledger.progress() for ledger in ledgers]
    # A failed row stays failed in later stages, so the furthest stage begun holds the freshest causes.
    furthest = max((number for number, stage in enumerate(stages) if stage.rows), default=0)
    errors = stages[furthest].errors
    pieces = Store(plan, len(stages) - 1).pieces(range(total))
    unfinished = [piece.rows for piece in pieces if piece.part is None or piece.strays]
    workers = [_worker(holder, job.run) for holder in holders]
    working = [worker for worker in workers if not worker["stalled"]]
    rate = sum(worker["rows_per_s"] for worker in working)
    left = sum(total - stage.rows for stage in stages)
    summary = _summary(plan.folder)
    if working or (workers and unfinished):
        status = "running" if working else "stalled"
    elif unfinished:
        status = summary["status"] if summary.get("status") in ("stopped", "failed") else "incomplete"
    else:
        status = summary["status"] if summary.get("status") in ("complete", "failed") else "incomplete"
    found = {
        "status": status,
        "message": None if workers else summary.get("message"),
        "rows": stages[-1].rows,
        "total_rows": total,
        "errors": errors,
        "stages": [
            {"name": stage.name, "rows": done.rows} for stage, done in zip(job.stages, stages, strict=True)
        ],
        "rows_per_s": round(rate, 3),
        "seconds_left": round(left / rate) if rate else None,
        **summarised_errors(ledgers[furthest].failures() if errors else None),
        "workers": workers,
        "unattended": _uncovered(unfinished, [range(*worker["rows"]) for worker in working]),
    }
    return dict(redact_values(found, storage_redactor([path], storage_options)))


def describe(status: Mapping[str, Any]) -> str:
    rows, total = status["rows"], status["total_rows"]
    share = f" ({rows / total:.1%})" if total else ""
    lines = [f"{status['status']}: {rows:,} of {total:,} rows{share}, {status['errors']:,} errors"]
    if status["message"]:
        lines.append(status["message"])
    if len(status["stages"]) > 1:
        lines += [f"  stage {stage['name']}: {stage['rows']:,} rows" for stage in status["stages"]]
    stalled = [worker for worker in status["workers"] if worker["stalled"]]
    if working := len(status["workers"]) - len(stalled):
        left = "?" if status["seconds_left"] is None else tqdm.format_interval(status["seconds_left"])
        lines.append(f"{working:,} working, {status['rows_per_s']:,.2f} rows/s, {left} left")
    lines += _section(
        "errors", (f"{c['rows']:,} {c['stage']}: {c['message']}" for c in status["error_causes"])
    )
    lines += _section(
        "stalled", (f"{_span(w['rows'])}, process {w['pid']} on {w['host']}: {w['stalled']}" for w in stalled)
    )
    lines += _section("unfinished, with nobody at work", map(_span, status["unattended"]))
    return visible("\n".join(lines))


def _stored_plan(folder: Folder) -> Plan:
    """As much of a plan as the ledger reads."""
    record = read_plan(folder)
    if record is None:
        raise JobError(f"status: no job has been started in {folder}.")
    if record["format_version"] != FORMAT_VERSION:
        raise JobError(f"status: the plan in {folder} is damaged, or from another release of omni_batch.")
    stored = record["job"]
    job = cast(Any, Job).model_construct(
        stages=[cast(Any, Stage).model_construct(name=stage["name"]) for stage in stored["stages"]],
        output=OutputConfig.model_construct(**stored["output"]),
        run=RunConfig.model_construct(**stored["run"]),
    )
    source = cast(Source, SimpleNamespace(num_rows=record["rows"]))
    return Plan(job, source, record["part_rows"], folder, record["digest"])


def _summary(folder: Folder) -> dict[str, Any]:
    try:
        return dict(json.loads(folder.read(SUMMARY)))
    except (FileNotFoundError, ValueError):
        return {}


def _worker(holder: Holder, run: RunConfig) -> dict[str, Any]:
    said = holder.status
    idle_s = time.time() - said.get("advanced", time.time())
    stalled = None
    if holder.is_running is False:
        stalled = "its process has died"
    elif not holder.live:
        stalled = f"no heartbeat for {tqdm.format_interval(holder.age_s)}"
    elif idle_s > (run.stall_timeout_s if said.get("loaded") else run.startup_timeout_s):
        stalled = f"no row finished for {tqdm.format_interval(idle_s)}"
    return {
        "rows": [holder.rows.start, holder.rows.stop],
        "host": holder.host,
        "pid": holder.pid,
        "rows_per_s": said.get("rows_per_s", 0),
        "stalled": stalled,
    }


def _uncovered(spans: list[range], covers: list[range]) -> list[list[int]]:
    """What `covers` leave of `spans`, with neighbours joined. Both are in order."""
    left: list[list[int]] = []
    ahead = covers[::-1]
    for span in spans:
        start = span.start
        while start < span.stop:
            while ahead and ahead[-1].stop <= start:
                ahead.pop()
            if ahead and ahead[-1].start <= start:
                start = ahead[-1].stop
                continue
            stop = min(span.stop, ahead[-1].start) if ahead else span.stop
            left.append([left.pop()[0] if left and left[-1][1] == start else start, stop])
            start = stop
    return left


def _span(rows: list[int]) -> str:
    return f"rows {rows[0]:,} to {rows[1] - 1:,}"


def _section(title: str, entries: Iterable[str]) -> list[str]:
    lines = [f"  {entry}" for entry in entries]
    more = [f"  and {len(lines) - _LINES_SHOWN:,} more"] if len(lines) > _LINES_SHOWN else []
    return [f"{title}:", *lines[:_LINES_SHOWN], *more] if lines else []

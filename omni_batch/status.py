"""How a job stands, from its output folder alone. Nothing is written, and no source or model is opened."""

import json
import time
from collections.abc import Iterable, Mapping
from typing import Any

from tqdm import tqdm

from omni_batch.export.summary import building_counts, summarised_errors
from omni_batch.io.folder import Folder
from omni_batch.plan.stored import StoredJob
from omni_batch.plan.update import unfinished_updates
from omni_batch.secrets import redact_values, storage_redactor
from omni_batch.store.layout import EVERY_ROW, SUMMARY
from omni_batch.store.lease import Holder, leases
from omni_batch.store.ledger import Ledger
from omni_batch.text import visible

_LINES_SHOWN = 10


def job_status(path: str, storage_options: Mapping[str, Any] | None = None) -> dict[str, Any]:
    stored = StoredJob.open("status", path, storage_options)
    updates = unfinished_updates(stored.folder, stored.record)
    update = _status(StoredJob(*updates[-1]), []) if updates else None
    found = _status(stored, update["workers"] if update else [])
    if update:
        found |= {"update": update} | ({"status": update["status"]} if update["workers"] else {})
    return dict(redact_values(found, storage_redactor([path], storage_options)))


def _status(stored: StoredJob, updating: list[dict[str, Any]]) -> dict[str, Any]:
    """The workers of an update hold leases here too."""
    folder, job, total = stored.folder, stored.record["job"], len(stored.rows)
    names = [stage["name"] for stage in job["stages"]]
    stores = [stored.store(number) for number in range(len(names))]
    elsewhere = {(worker["host"], worker["pid"]) for worker in updating}
    holders = [h for h in leases(folder) if h.rows != EVERY_ROW and (h.host, h.pid) not in elsewhere]
    ledgers = list(map(Ledger, stores))
    stages = [ledger.progress() for ledger in ledgers]
    # A failed row stays failed in later stages, so the furthest stage begun holds the freshest causes.
    furthest = max((number for number, stage in enumerate(stages) if stage.rows), default=0)
    errors = stages[furthest].errors
    extents = stores[-1].extents(range(total))
    unfinished = [extent.rows for extent in extents if extent.part is None or extent.strays]
    workers = [_worker(holder, job["run"]) for holder in holders]
    working = [worker for worker in workers if not worker["stalled"]]
    rate = sum(worker["rows_per_s"] for worker in _by_process(working))
    left = sum(total - stage.rows for stage in stages)
    summary = _summary(folder)
    if working or (workers and unfinished):
        status = "running" if working else "stalled"
    elif unfinished:
        status = summary["status"] if summary.get("status") in ("stopped", "failed") else "incomplete"
    else:
        status = summary["status"] if summary.get("status") in ("complete", "failed") else "incomplete"
    return {
        "status": status,
        "message": None if workers else summary.get("message"),
        "rows": stages[-1].rows,
        "total_rows": total,
        "errors": errors,
        "stages": [{"name": name, **done._asdict()} for name, done in zip(names, stages, strict=True)],
        "rows_per_s": round(rate, 3),
        "seconds_left": round(left / rate) if rate else None,
        **summarised_errors(ledgers[furthest].failures() if errors else None),
        "workers": workers,
        "unattended": _uncovered(unfinished, [range(*worker["rows"]) for worker in working]),
    }


def describe(status: Mapping[str, Any]) -> str:
    rows, total = status["rows"], status["total_rows"]
    share = f" ({rows / total:.1%})" if total else ""
    lines = [f"{status['status']}: {rows:,} of {total:,} rows{share}, {status['errors']:,} errors"]
    if status["message"]:
        lines.append(status["message"])
    for stage in status["stages"]:
        if len(status["stages"]) > 1:
            lines.append(
                ", ".join([f"  stage {stage['name']}: {stage['rows']:,} rows", *building_counts(stage)])
            )
        elif counts := building_counts(stage):
            lines.append(f"  {', '.join(counts)}")
    stalled = [worker for worker in status["workers"] if worker["stalled"]]
    if working := len(_by_process(worker for worker in status["workers"] if not worker["stalled"])):
        left = "?" if status["seconds_left"] is None else tqdm.format_interval(status["seconds_left"])
        lines.append(f"{working:,} working, {status['rows_per_s']:,.2f} rows/s, {left} left")
    lines += _section(
        "errors", (f"{c['rows']:,} {c['stage']}: {c['message']}" for c in status["error_causes"])
    )
    lines += _section(
        "stalled", (f"{_span(w['rows'])}, process {w['pid']} on {w['host']}: {w['stalled']}" for w in stalled)
    )
    lines += _section("unfinished, with nobody at work", map(_span, status["unattended"]))
    if "update" in status:
        lines.append(f"run.update is {describe(status['update'])}")
    return visible("\n".join(lines))


def _summary(folder: Folder) -> dict[str, Any]:
    try:
        return dict(json.loads(folder.read(SUMMARY)))
    except FileNotFoundError, ValueError:
        return {}


def _worker(holder: Holder, run: Mapping[str, Any]) -> dict[str, Any]:
    said = holder.status
    idle_s = time.time() - said.get("advanced", time.time())
    stalled = None
    if holder.is_running is False:
        stalled = "its process has died"
    elif not holder.live:
        stalled = f"no heartbeat for {tqdm.format_interval(holder.age_s)}"
    elif idle_s > run["stall_timeout_s" if said.get("loaded") else "startup_timeout_s"]:
        stalled = f"no row finished for {tqdm.format_interval(idle_s)}"
    return {
        "rows": [holder.rows.start, holder.rows.stop],
        "host": holder.host,
        "pid": holder.pid,
        "rows_per_s": said.get("rows_per_s", 0),
        "stalled": stalled,
    }


def _by_process(workers: Iterable[Mapping[str, Any]]) -> list[Mapping[str, Any]]:
    """A replica holds two ranges while the first drains."""
    return list({(worker["host"], worker["pid"]): worker for worker in workers}.values())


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

"""From what the sample showed to figures for the whole job."""

import re
from collections import Counter
from collections.abc import Callable
from typing import Any

import numpy as np

from omni_batch.backend.measures import Findings, Measure
from omni_batch.columns.schema import identity_fields
from omni_batch.dry_run.sample import FIRST_ROWS, InputSample
from omni_batch.dry_run.size import column_bounds
from omni_batch.errors import RowError
from omni_batch.export.summary import error_causes
from omni_batch.pipeline.order import Request
from omni_batch.plan import Plan
from omni_batch.plan.make import read_plan
from omni_batch.records import Filtered, Prompt
from omni_batch.reuse import count_reusable

# How vLLM's renderer and its input processor say so.
_OVER_LONG = re.compile(r"maximum (context|model) length")

Outcome = tuple[Request, Measure | RowError]


def estimate(plan: Plan, sample: InputSample, findings: Findings) -> dict[str, Any]:
    outcomes = _outcomes(sample, findings)
    good = [(request, found) for request, found in outcomes if isinstance(found, Measure)]
    refused = [(request, found) for request, found in outcomes if isinstance(found, RowError)]
    bad = [(request, error) for request, error in refused if not isinstance(error, Filtered)]
    filtered = sum(
        len(request.positions) for request in sample.requests if isinstance(request.prompt, Filtered)
    )
    over_long = sum(len(request.positions) for request, error in bad if _OVER_LONG.search(error.message))

    # Scale factors from the sample to the job: one for the rows read, and one for the rows rendered.
    read = sum(len(request.positions) for request in sample.requests)
    measured = sum(len(request.positions) for request, _ in outcomes)
    per_read = len(sample.rows) / max(sample.rows_read, 1)
    per_measured = per_read * read / max(measured, 1)

    def total(value: Callable[[Measure], int]) -> int:
        return round(per_measured * sum(len(request.positions) * value(found) for request, found in good))

    lengths = [found.prompt_tokens for request, found in good for _ in request.positions] or [0]
    prompts = [request.valid_prompt for request, _ in good for _ in request.positions]
    weighted = [(per_measured * len(request.positions), found) for request, found in good]
    turns = float(np.mean([_turns(request) for request, _ in good for _ in request.positions] or [1]))
    columns = column_bounds(plan.job, findings, weighted, turns)
    samples = max((found.samples for _, found in good), default=1)
    columns["kept columns"] = (round(per_read * samples * sample.kept_bytes),) * 2
    stage = plan.job.stages[0]
    pieces = sum(len(request.positions) for request in sample.requests if isinstance(request.prompt, Prompt))
    return {
        "status": "dry_run",
        "rows": len(sample.rows),
        "rows_done": _rows_done(plan, sample.rows),
        "sample": {
            "rows_read": sample.rows_read,
            "rows_rendered": measured,
            "is_whole": sample.rows_read == len(sample.rows) and measured == read,
        },
        "prompts": [_shown(plan, *outcome) for outcome in outcomes[:FIRST_ROWS]],
        "tokens": {
            "prompt": total(lambda found: found.prompt_tokens),
            "media": total(lambda found: found.media_tokens),
            "output_at_most": round(turns * total(lambda found: found.samples * found.max_output_tokens)),
            "median_prompt": int(np.median(lengths)),
            "longest_prompt": max(lengths),
            "context": findings.contexts[0],
        },
        "pieces": round(per_read * pieces) if stage.split else None,
        "tries_at_most": stage.retry and stage.retry.attempts * total(lambda found: found.samples),
        "turns_per_row": round(turns, 2),
        "rows_filtered": round(per_read * filtered),
        "rows_over_long": round(per_measured * over_long),
        "rows_truncated": total(lambda found: found.truncated),
        "rows_bad": round(per_measured * (sum(len(request.positions) for request, _ in bad) - over_long)),
        "error_causes": error_causes(
            (error.stage, error.message, len(request.positions)) for request, error in bad
        ),
        "rows_duplicate": round(per_read * (read - len(sample.requests))),
        "shared": {
            "prefix_tokens": round(per_measured * sum(found.shared_tokens for _, found in good)),
            "media_items": round(per_read * _repeated_media(sample.requests)),
        },
        "rows_reusable": round(per_measured * count_reusable(plan.job, 0, prompts)),
        "output_bytes": {
            "at_least": sum(low for low, _ in columns.values()),
            "at_most": sum(high for _, high in columns.values()),
            "columns": {name: {"at_least": low, "at_most": high} for name, (low, high) in columns.items()},
        },
    }


def _outcomes(sample: InputSample, findings: Findings) -> list[Outcome]:
    """Up to the first request that there was no time for, so that rows failing early are not over-counted."""
    outcomes: list[Outcome] = []
    for request in sample.requests[: sample.fetched]:
        found = request.prompt if isinstance(request.prompt, RowError) else findings.outcomes.get(request.id)
        if found is None:
            break
        outcomes.append((request, found))
    return outcomes


def _shown(plan: Plan, request: Request, found: Measure | RowError) -> dict[str, Any]:
    file, row, _ = (field.name for field in identity_fields(plan.job))
    place = request.positions[0]
    origin = {
        "source_file": request.carried[file][place].as_py(),
        "source_row": request.carried[row][place].as_py(),
    }
    if isinstance(found, Filtered):
        return origin | {"filtered": True}
    if isinstance(found, RowError):
        return origin | {"error": found.message, "error_stage": found.stage}
    return origin | {"text": found.text, "tokens": found.prompt_tokens}


def _turns(request: Request) -> int:
    """The answers to generate: more than one where `prompt.regenerate` is `all`."""
    return 1 + sum(message["content"] is None for message in request.valid_prompt.messages or ())


def _repeated_media(requests: list[Request]) -> int:
    prompts = (request.prompt for request in requests if isinstance(request.prompt, Prompt))
    uses = Counter(media.location or media.digest for prompt in prompts for media in prompt.media)
    return uses.total() - len(uses)


def _rows_done(plan: Plan, rows: range) -> int:
    """What a real run would find in the output folder, and resume from."""
    if plan.job.run.overwrite or (read_plan(plan.folder) or {}).get("digest") != plan.digest:
        return 0
    return plan.ledger(len(plan.job.stages) - 1).progress(rows).rows

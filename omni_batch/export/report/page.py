"""What the page says, gathered and handed to its template."""

import logging
from collections.abc import Callable
from functools import partial
from typing import Any

import jinja2
import pyarrow as pa
import pyarrow.compute as pc
import yaml

from omni_batch.columns.schema import all_stage_fields, identity_fields
from omni_batch.config import Stage
from omni_batch.errors import RunError
from omni_batch.export.report import charts
from omni_batch.export.report.examples import examples
from omni_batch.export.report.sample import OutputSample, evenly
from omni_batch.export.summary import building_counts
from omni_batch.plan import Plan
from omni_batch.secrets import redactor
from omni_batch.store.layout import REPORT
from omni_batch.tasks import TASKS
from omni_batch.text import visible

FAILED_ROWS_A_STEP = 4
SHOWN_CHARS = 1500

_ANSWERS = ("generation", "label", "score", *TASKS["likelihood"].columns, "choice", "choice_logprobs")
_COUNTS = {"num_prompt_tokens": "Prompt tokens", "num_output_tokens": "Output tokens"}
_COLUMNS = (
    *_ANSWERS,
    *_COUNTS,
    "piece",
    "reasoning",
    "finish_reason",
    "truncated",
    "filtered",
    "error",
    "error_stage",
)
_WAITS = {"read": "Waiting for the source", "render": "Waiting for rendering", "write": "Waiting for storage"}


def write_report(plan: Plan, summary: dict[str, Any]) -> None:
    """Of the rows that are in parts so far, whatever the job's status."""
    try:
        page = _page(plan, summary)
    except RunError:
        raise
    except Exception as error:  # the rows are safe, and no value among them may fail the job now
        cause = _text(redactor(plan.job), f"{type(error).__name__}: {error}")
        logging.getLogger(__name__).warning("%s was not written: %s", REPORT, cause)
        plan.folder.delete([REPORT])
        return
    plan.folder.write(REPORT, page.encode(errors="backslashreplace"))


def _page(plan: Plan, summary: dict[str, Any]) -> str:
    job = plan.job
    identity = [field.name for field in identity_fields(job)]
    prefixes = [job.prefix(stage) for stage in job.stages]
    types = {field.name: field.type for field in all_stage_fields(job)}
    # The answers of a stage that a later one has gathered are lists, and are only counted.
    whole = [prefix for prefix in prefixes if not pa.types.is_list(types[prefix + "error"])]
    sample = OutputSample(plan, [*identity, *(prefix + name for prefix in whole for name in _COLUMNS)])
    shown = examples(plan, sample, with_prompts=prefixes[0] in whole)
    numbers = {example.position: number for number, example in enumerate(shown, 1)}
    stages = [
        {
            "config": stage,
            "prefix": prefix,
            "done": done,
            "histograms": _histograms(sample, stage, prefix),
            "maps": _maps(sample, stage, prefix, numbers) if prefix in whole else [],
            "is_gathered": prefix not in whole,
            "counts": building_counts(done),
        }
        for stage, prefix, done in zip(job.stages, prefixes, summary["stages"], strict=True)
    ]
    return _template(redactor(job)).render(
        summary=summary,
        stages=stages,
        identity=identity,
        sampled=len(sample.table),
        examples=shown,
        failed=_failed_rows(sample, prefixes[-1]),
        rates=_rates(summary["timings"]),
        spent=_time_spent(summary["timings"]),
        job=yaml.safe_dump(summary["job"], sort_keys=False, allow_unicode=True),
    )


def _template(hide: Callable[[str], str]) -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "."), autoescape=True, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters |= {
        "text": partial(_text, hide),
        "count": "{:,.0f}".format,
        "brief": _brief,
        "rate": lambda value: f"{value:,.0f}" if value >= 100 else f"{value:.3g}",
        "share": lambda value: "<0.1%" if 0 < value < 0.001 else f"{value:.1%}".replace(".0%", "%"),
        "at": "{:.2%}".format,
        "duration": charts.duration,
    }
    return environment.get_template("page.html")


def _text(hide: Callable[[str], str], value: Any, most: int = SHOWN_CHARS) -> str:
    """Credentials are hidden before the cut, which could leave half of one."""
    text = str(value)
    shown = visible(hide(text[: most + 4096])[:most])
    return shown if len(text) <= most else f"{shown}… ({len(text):,} characters)"


def _brief(number: int) -> str:
    for size, letter in ((10**12, "T"), (10**9, "B"), (10**6, "M")):
        if number >= size:
            return f"{number / size:.1f}{letter}"
    return f"{number:,}"


def _histograms(sample: OutputSample, stage: Stage, prefix: str) -> dict[str, charts.Chart]:
    found: dict[str, charts.Chart] = {}
    for name, title in _COUNTS.items():
        is_counted = stage.kind.generates or name == "num_prompt_tokens"
        if is_counted and prefix + name in sample.table.column_names:
            counts = sample.table[prefix + name].drop_null().to_numpy()
            found |= {title: charts.histogram(counts)} if len(counts) else {}
    return found


def _maps(sample: OutputSample, stage: Stage, prefix: str, numbers: dict[int, int]) -> list[dict[str, Any]]:
    """`numbers` are the examples', by their positions in the sample."""
    maps: list[dict[str, Any]] = []
    for name in ["embedding"] if "embedding" in stage.kind.columns else stage.embeddings:
        vectors = sample.vectors(prefix + name, also=list(numbers))
        if len(vectors.positions) < 2:
            maps.append({"column": prefix + name, "points": []})
            continue
        places, kept = charts.projection(vectors.values)
        rows = sample.table.take(vectors.positions).to_pylist()
        points = [
            {"x": x, "y": y, "number": numbers.get(position), "row": row}
            for (x, y), position, row in zip(places, vectors.positions, rows, strict=True)
        ]
        maps.append(
            {"column": prefix + name, "points": points, "kept": kept, "width": vectors.values.shape[1]}
        )
    return maps


def _failed_rows(sample: OutputSample, prefix: str) -> list[dict[str, Any]]:
    if not len(sample.table):
        return []
    steps, rows = sample.table[f"{prefix}error_stage"], []
    for step in steps.drop_null().unique():
        failed = sample.table.filter(pc.equal(steps, step))
        rows += failed.take(evenly(len(failed), FAILED_ROWS_A_STEP)).to_pylist()
    return rows


def _rates(timings: dict[str, Any]) -> dict[str, charts.Chart]:
    if not timings.get("rows_per_s"):
        return {}
    # The timeline stops up to one step before the end, where a short job does most of its rows.
    totals = [timings[key] * timings["compute_s"] for key in ("rows_per_s", "tokens_per_s")]
    earlier = [point for point in timings["timeline"] if point[0] < timings["total_s"]]
    times, *counts = zip((0, 0, 0), *earlier, (timings["total_s"], *totals), strict=True)
    found = {
        f"{unit.capitalize()} a second": charts.throughput(times, values, f"{unit}/s")
        for unit, values in zip(("rows", "tokens"), counts, strict=True)
    }
    return {title: chart for title, chart in found.items() if chart}


def _time_spent(timings: dict[str, Any]) -> dict[str, float]:
    compute, copying = timings.get("compute_s", 0), timings.get("reuse_s", 0)
    if not compute and not copying:
        return {}
    waits = {
        _WAITS.get(name, f"Waiting: {name}"): share * compute
        for name, share in timings["engine_waited"].items()
    }
    return {
        **({"Copying reused rows": copying} if copying else {}),
        "Starting the engine": timings["startup_s"],
        "Computing": max(compute - sum(waits.values()), 0),
        **waits,
        "Other": max(timings["total_s"] - timings["startup_s"] - compute - copying, 0),
    }

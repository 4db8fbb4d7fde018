"""A dry run's figures as text for a terminal."""

import re
from collections.abc import Iterator
from typing import Any

from omni_batch.columns.table import TOKEN_BYTES
from omni_batch.config import Job
from omni_batch.text import visible

SHOWN_CHARS = 8000
CAUSES_SHOWN = 5
# An image becomes hundreds of one token.
_REPEATED_TOKEN = re.compile(r"(<[^<>\s]{1,40}>)\1{7,}")


def describe(job: Job, figures: dict[str, Any]) -> str:
    sections = [
        "Dry run: no weights are loaded and nothing is written.",
        *map(_prompt, figures["prompts"]),
        "\n".join([_heading(job, figures), *(f"  {name:<16}{text}" for name, text in _lines(job, figures))]),
        "\n".join(_notes(job, figures)),
    ]
    return visible("\n\n".join(filter(None, sections)))


def _prompt(prompt: dict[str, Any]) -> str:
    origin = f"{prompt['source_file']}, row {prompt['source_row']}"
    if "filtered" in prompt:
        return f"--- {origin}: left out by prompt.function or `when` ---"
    if "error" in prompt:
        return f"--- {origin}: fails at {prompt['error_stage']} ---\n{prompt['error']}"
    text = _REPEATED_TOKEN.sub(lambda run: f"{run[1]}[{len(run[0]) // len(run[1])} times]", prompt["text"])
    if (extra := len(text) - SHOWN_CHARS) > 0:
        text = f"{text[: SHOWN_CHARS // 2]}[{extra:,} characters not shown]{text[-SHOWN_CHARS // 2 :]}"
    return f"--- {origin}: {prompt['tokens']:,} tokens ---\n{text}"


def _heading(job: Job, figures: dict[str, Any]) -> str:
    sample = figures["sample"]
    stage = f", stage {job.stages[0].name}" if len(job.stages) > 1 else ""
    basis = "all rendered" if sample["is_whole"] else f"estimated from {sample['rows_rendered']:,}"
    return f"--- {figures['rows']:,} rows{stage}: {basis} ---"


def _lines(job: Job, figures: dict[str, Any]) -> Iterator[tuple[str, str]]:
    tokens, shared, is_whole = figures["tokens"], figures["shared"], figures["sample"]["is_whole"]

    def amount(count: int) -> str:
        return f"{count:,}" if is_whole else f"about {float(f'{count:.3g}'):,.0f}"

    def share(count: int, whole: int = max(figures["rows"], figures["pieces"] or 0)) -> str:
        if not count:
            return "none" if is_whole else "none in the sample"
        return f"{amount(count)} ({count / whole:.1%})"

    lengths = "median {median_prompt:,} a row, longest {longest_prompt:,}, context {context:,}"
    yield "prompt tokens", f"{amount(tokens['prompt'])}; {lengths.format(**tokens)}"
    if tokens["media"]:
        yield "media tokens", amount(tokens["media"])
    if job.stages[0].kind.generates:
        yield "output tokens", f"at most {amount(tokens['output_at_most'])}"
    if figures["pieces"] is not None:
        yield "pieces", f"{amount(figures['pieces'])}, each of which counts as a row below"
    if figures["tries_at_most"]:
        yield "tries", f"at most {amount(figures['tries_at_most'])}; the tokens above are the first try's"
    if job.stages[0].prompt.function or job.stages[0].when:
        yield "filtered rows", share(figures["rows_filtered"])
    yield "over-long rows", share(figures["rows_over_long"])
    if job.stages[0].prompt.truncate:
        yield "truncated rows", share(figures["rows_truncated"])
    yield "other bad rows", share(figures["rows_bad"])
    for cause in figures["error_causes"][:CAUSES_SHOWN]:
        yield "", f"{cause['rows']:,} seen at {cause['stage']}: {' '.join(cause['message'].split())[:300]}"
    yield "duplicate rows", share(figures["rows_duplicate"])
    yield "shared tokens", share(shared["prefix_tokens"], tokens["prompt"])
    if tokens["media"]:
        yield "repeated media", amount(shared["media_items"]) if shared["media_items"] else share(0)
    if job.run.reuse:
        yield "reusable rows", share(figures["rows_reusable"])
    if figures["rows_done"]:
        yield "already done", f"{figures['rows_done']:,} rows, which the figures above include"
    yield "output size", f"{_bounds(figures['output_bytes'])} before compression"


def _notes(job: Job, figures: dict[str, Any]) -> Iterator[str]:
    for stage in job.stages:
        for name, embedding in stage.embeddings.items():
            size = figures["output_bytes"]["columns"].get(job.prefix(stage) + name)
            if embedding.pool == "none" and size:
                halve = ", and dtype=float16 halves them" if embedding.dtype == "float32" else ""
                yield (
                    f"Warning: embeddings.{name} keeps a vector for every token, which comes to "
                    f"{_bounds(size)}. pool=mean keeps one in their place{halve}."
                )
    if figures["rows_over_long"]:
        yield "Over-long rows become error rows. Raise engine.max_model_len, or set prompt.truncate."
    if figures["rows_over_long"] + figures["rows_bad"] > job.run.max_error_rate * figures["rows"]:
        yield f"Warning: more rows are bad than run.max_error_rate={job.run.max_error_rate:g} allows."
    if job.stages[0].model.endpoint:
        yield f"Token counts are guessed at {TOKEN_BYTES} bytes a token: only the server has the tokenizer."
    if not figures["sample"]["is_whole"]:
        yield "A sample misses rare bad rows, and the duplicates and shared work of rows that lie far apart."
    if figures["turns_per_row"] > 1:
        yield (
            f"A row has {figures['turns_per_row']:g} turns to generate on average. Later turns need the "
            "earlier answers, so prompt tokens and over-long rows are those of each row's first turn."
        )
    if later := ", ".join(stage.name for stage in job.stages[1:]):
        yield (
            f"The prompts of later stages ({later}) need earlier answers. Their settings were checked, "
            "and they count only in the output size, as if their prompts could fill the context."
        )


def _bounds(size: dict[str, Any]) -> str:
    low, high = _size(size["at_least"]), _size(size["at_most"])
    return low if low == high else f"{low} to {high}"


def _size(count: float) -> str:
    for unit in ("bytes", "kB", "MB", "GB", "TB"):
        if count < 999.5:
            return f"{count:.3g} {unit}"
        count /= 1000
    return f"{count:,.1f} PB"

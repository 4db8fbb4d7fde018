"""The output's size before compression: with empty answers, and with every answer as long as it may be."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import cache, partial
from math import prod

from omni_batch.backend.measures import Findings, Measure
from omni_batch.columns.table import Tokens, column_bytes
from omni_batch.config import Job, Stage


def column_bounds(
    job: Job, findings: Findings, requests: Sequence[tuple[float, Measure]], turns: float
) -> dict[str, tuple[int, int]]:
    """Bounds for each added column. `requests` are the first stage's, each with the rows it stands for."""
    lows: dict[str, float] = defaultdict(float)
    highs: dict[str, float] = defaultdict(float)
    for number, (stage, widths) in enumerate(zip(job.stages, findings.widths, strict=True)):
        answers = job.prefix(stage) + "answers"
        sizes = cache(partial(column_bytes, job, stage, widths))
        for rows, first in requests:
            samples = first.samples * prod(job.branching(later).draws for later in range(1, len(job.stages)))
            high = _later(stage, findings.contexts[number], first) if number else first
            if stage.prompt.regenerate == "all":
                high = replace(high, prompt_tokens=findings.contexts[number])
            low = replace(first, max_output_tokens=0, prompt_tokens=0 if number else first.prompt_tokens)
            for bounds, request in ((lows, low), (highs, high)):
                tokens = Tokens(
                    request.prompt_tokens,
                    request.max_output_tokens,
                    request.media_items,
                    request.media_tokens,
                )
                for name, size in sizes(tokens).items():
                    bounds[name] += rows * samples * (turns if name == answers else 1) * size
    return {name: (round(lows[name]), round(highs[name])) for name in highs}


def _later(stage: Stage, context: int, first: Measure) -> Measure:
    """A later stage's prompts are unknown. At worst they fill the context, and have the first's media."""
    output = min(stage.sampling.get("max_tokens") or context, context) if stage.kind.generates else 0
    return replace(first, prompt_tokens=context, max_output_tokens=output)

"""The output's size before compression: with empty answers, and with every answer as long as it may be."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa

from omni_batch.config import Embedding, Job, Stage
from omni_batch.sinks.columns import stage_fields
from omni_batch.worker.measures import Findings, Measure
from omni_batch.worker.messages import Widths

_TEXT_BYTES = 4  # a token, about
_LOGPROB_BYTES = 24
_SMALL_CELL_BYTES = 8
_VOCABULARY = 150_000  # of a large model, for `logprobs: -1`


def column_bytes(
    job: Job, findings: Findings, requests: Sequence[tuple[float, Measure]], turns: float
) -> dict[str, tuple[int, int]]:
    """Bounds for each added column. `requests` are the first stage's, each with the rows it stands for."""
    lows: dict[str, float] = defaultdict(float)
    highs: dict[str, float] = defaultdict(float)
    for number, (stage, widths) in enumerate(zip(job.stages, findings.widths, strict=True)):
        fields = stage_fields(job, stage, widths)
        for rows, first in requests:
            samples = first.samples if len(job.stages) == 1 else job.stages[-1].sampling.get("n", 1)
            high = _later(stage, findings.contexts[number], first) if number else first
            if stage.prompt.regenerate == "all":
                high = replace(high, prompt_tokens=findings.contexts[number])
            low = replace(first, max_output_tokens=0, prompt_tokens=0 if number else first.prompt_tokens)
            for bounds, request in ((lows, low), (highs, high)):
                for field in fields:
                    own = field.with_name(field.name.removeprefix(job.prefix(stage)))
                    cells = rows * samples * (turns if own.name == "answers" else 1)
                    bounds[field.name] += cells * _cell_bytes(own, stage, widths, request)
    return {name: (round(lows[name]), round(highs[name])) for name in highs}


def _later(stage: Stage, context: int, first: Measure) -> Measure:
    """A later stage's prompts are unknown. At worst they fill the context, and have the first's media."""
    output = min(stage.sampling.get("max_tokens") or context, context) if stage.task == "generate" else 0
    return replace(first, prompt_tokens=context, max_output_tokens=output)


def _cell_bytes(field: pa.Field, stage: Stage, widths: Widths, request: Measure) -> int:
    prompt, output = request.prompt_tokens, request.max_output_tokens
    if embedding := stage.embeddings.get(field.name):
        width = getattr(widths, embedding.of) * np.dtype(embedding.dtype).itemsize
        return int(_vectors(embedding, request) * width)
    if pa.types.is_fixed_size_list(field.type):
        return int(field.type.list_size * field.type.value_type.byte_width)
    if field.name in ("logprobs", "prompt_logprobs"):
        top = stage.sampling.get(field.name) or 0
        entries = 1 + (_VOCABULARY if top == -1 else top)
        return int((output if field.name == "logprobs" else prompt) * entries * _LOGPROB_BYTES)
    return {
        "generation": output * _TEXT_BYTES,
        "answers": output * _TEXT_BYTES,
        "parsed": output * _TEXT_BYTES,
        "rendered_prompt": prompt * _TEXT_BYTES,
        "prompt_token_ids": prompt * 4,
        "output_token_ids": output * 4,
        "request_hash": 32,
    }.get(field.name, _SMALL_CELL_BYTES)


def _vectors(embedding: Embedding, request: Measure) -> int:
    if embedding.of == "encoder":
        return request.media_tokens if embedding.pool == "none" else request.media_items
    if embedding.pool != "none":
        return 1
    # The last generated token is never an input.
    prompt, output = request.prompt_tokens, max(request.max_output_tokens - 1, 0)
    return {"prompt": prompt, "output": output, "all": prompt + output}[embedding.span]

"""The rows shown in full: each with its prompt and media, read from the source again."""

from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from omni_batch.columns.schema import identity_fields
from omni_batch.errors import RunError
from omni_batch.export.report.previews import Preview, previews
from omni_batch.export.report.sample import OutputSample, evenly
from omni_batch.pipeline.order import Block
from omni_batch.pipeline.read import read_inputs
from omni_batch.plan import Plan
from omni_batch.records import Prompt

MAX_EXAMPLES = 12
MAX_MEDIA = 3
MAX_TURNS = 4
MAX_CHOICES = 10
# Reaching a row means reading those before it in its row group, so examples come from the source's start.
REACH_ROWS, REACH_BYTES = 2000, 32 << 20


@dataclass(frozen=True)
class Example:
    position: int  # in the sample's table
    row: dict[str, Any]
    turns: list[tuple[str, str]]  # role and text
    media: list[Preview]
    more_media: int


def examples(plan: Plan, sample: OutputSample, with_prompts: bool) -> list[Example]:
    file, row, _ = (field.name for field in identity_fields(plan.job))
    if not len(sample.table):
        return []
    stored = sum(each.num_bytes for each in plan.source.files) // plan.source.num_rows
    reach = min(max(REACH_BYTES // max(stored, 1), MAX_EXAMPLES), REACH_ROWS, len(sample.first_part))
    firsts = np.flatnonzero(plan.store(len(plan.job.stages) - 1).columns.is_first(sample.table))[:reach]
    chosen = evenly(len(firsts), MAX_EXAMPLES)
    prompts = _prompts(plan, sample.first_part.start + np.array(chosen)) if with_prompts else {}

    rows = sample.table.take(firsts[chosen]).to_pylist()
    found = [prompts.get((each[file], each[row]), Prompt()) for each in rows]
    shown = iter(previews(plan, [media for prompt in found for media in prompt.media[:MAX_MEDIA]]))
    return [
        Example(
            int(position),
            values,
            turns_of(prompt),
            [next(shown) for _ in prompt.media[:MAX_MEDIA]],
            len(prompt.media[MAX_MEDIA:]),
        )
        for position, values, prompt in zip(firsts[chosen], rows, found, strict=True)
    ]


def _prompts(plan: Plan, indices: np.ndarray) -> dict[tuple[str, int], Prompt]:
    """The first stage's, by source file and row, as far as `run.lookahead_mb` holds them."""
    names = [field.name for field in identity_fields(plan.job)[:2]]
    found: dict[tuple[str, int], Prompt] = {}
    held = Block(plan.job.stages[0], b"")
    with suppress(RunError):  # answers without their prompts are still worth showing
        for carried, prompts in read_inputs(plan, 0, range(indices[0], indices[-1] + 1), [indices]):
            for file, row, prompt in zip(*carried.select(names).to_pydict().values(), prompts, strict=True):
                found.setdefault((file, row), prompt if isinstance(prompt, Prompt) else Prompt())
            held.add(carried, prompts)
            if held.num_bytes >= plan.job.run.lookahead_mb << 20:
                break
    return found


def turns_of(prompt: Prompt) -> list[tuple[str, str]]:
    """A label and a text for each part of the prompt that people want to see."""
    return [*_turns(prompt), *_continuations(prompt)]


def _turns(prompt: Prompt) -> list[tuple[str, str]]:
    if prompt.messages is not None:
        turns = [(message["role"], _text_of(message)) for message in prompt.messages]
        earlier = len(turns) - MAX_TURNS
        return turns if earlier <= 0 else [("…", f"{earlier} earlier"), *turns[-MAX_TURNS:]]
    forms = {
        "text": prompt.text,
        "paired with": prompt.text_pair,
        "token ids": prompt.token_ids and " ".join(map(str, prompt.token_ids[:1000])),
        "embeddings": prompt.embeds and str(list(prompt.embeds.shape)),
    }
    return [(form, text) for form, text in forms.items() if isinstance(text, str)]


def _continuations(prompt: Prompt) -> list[tuple[str, str]]:
    texts = (prompt.continuations or ())[:MAX_CHOICES]
    return [(f"choice {number}" if len(texts) > 1 else "answer", text) for number, text in enumerate(texts)]


def _text_of(message: dict[str, Any]) -> str:
    content = message.get("content") or str(message.get("tool_calls") or "")
    if isinstance(content, str):
        return content
    return " ".join(part["text"] for part in content if "text" in part)

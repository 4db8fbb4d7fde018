"""The size of a row's output, column by column, and from that how many rows go into a part."""

from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pyarrow as pa

from omni_batch.backend.messages import Widths
from omni_batch.columns.schema import stage_fields
from omni_batch.config import Embedding, Job, Stage

if TYPE_CHECKING:
    from omni_batch.sources import Source

PART_BYTES = 256 << 20
MAX_PART_ROWS = 50_000
USUAL_TOKENS = 1024  # of an answer with no limit, or of an image, clip or video

# Parts are sized before the model is loaded, so these are for a large one.
_WIDTHS = Widths(hidden=4096, encoder=4096, pooled=4096)
_VOCABULARY = 150_000
_SHORTEST_PROMPT, _LONGEST_PROMPT = 256, 8192
_TOKEN_BYTES = 4  # as an id, and about that as text
_LOGPROB_BYTES = 24
_SMALL_CELL_BYTES = 8
_TEXT_EXPANSION = 3  # of compressed text; media are compressed already
_MAX_TEXT_BYTES = 64 << 10
_SAMPLE_ROWS = 16


class Tokens(NamedTuple):
    """The lengths of one sample."""

    prompt: int
    output: int
    media_items: int
    media: int


def column_bytes(job: Job, stage: Stage, widths: Widths, tokens: Tokens) -> dict[str, int]:
    """What one sample takes in each of a stage's columns, before compression."""
    prefix = job.prefix(stage)
    return {
        field.name: _cell_bytes(field.name.removeprefix(prefix), field.type, stage, widths, tokens)
        for field in stage_fields(job, stage, widths)
    }


def choose_part_rows(job: Job, source: "Source") -> int:
    if job.output.part_rows:
        return job.output.part_rows
    return max(1, min(MAX_PART_ROWS, PART_BYTES // output_bytes_per_row(job, source)))


def output_bytes_per_row(job: Job, source: "Source") -> int:
    """A generous estimate for one input row, with all its samples."""
    stored = _stored_bytes_per_row(job, source)
    size = _kept_bytes(job, source, stored)
    text = stored * _TEXT_EXPANSION // _TOKEN_BYTES
    prompt = min(max(text, _SHORTEST_PROMPT), _LONGEST_PROMPT)
    if any(_is_heavy(field.type) for field in source.schema):
        prompt = USUAL_TOKENS
    for stage in job.stages:
        output = whole_number(stage.sampling.get("max_tokens"), USUAL_TOKENS)
        size += sum(column_bytes(job, stage, _WIDTHS, Tokens(prompt, output, 1, _SHORTEST_PROMPT)).values())
    return size * whole_number(job.stages[-1].sampling.get("n"), 1)


def whole_number(value: Any, default: int) -> int:
    """An option that vLLM has yet to check, and so may be anything."""
    return int(value) if isinstance(value, int | float) and 1 <= value < 2**63 else default


def _cell_bytes(name: str, kind: pa.DataType, stage: Stage, widths: Widths, tokens: Tokens) -> int:
    if embedding := stage.embeddings.get(name):
        vector = getattr(widths, embedding.of) * np.dtype(embedding.dtype).itemsize
        return int(_vectors(embedding, tokens) * vector)
    if pa.types.is_fixed_size_list(kind):
        return int(kind.list_size * kind.value_type.byte_width)
    if pa.types.is_primitive(kind):
        return _SMALL_CELL_BYTES
    # Every column of varying size must be listed.
    return {
        **dict.fromkeys(("finish_reason", "label", "error", "error_stage"), _SMALL_CELL_BYTES),
        **dict.fromkeys(
            ("generation", "answers", "parsed", "output_token_ids"), tokens.output * _TOKEN_BYTES
        ),
        **dict.fromkeys(("rendered_prompt", "prompt_token_ids"), tokens.prompt * _TOKEN_BYTES),
        "reasoning": _SMALL_CELL_BYTES,  # its tokens are among those of `generation`
        "request_hash": 32,
        "logprobs": tokens.output * _logprob_bytes(stage.sampling.get("logprobs")),
        "prompt_logprobs": tokens.prompt * _logprob_bytes(stage.sampling.get("prompt_logprobs")),
    }[name]


def _vectors(embedding: Embedding, tokens: Tokens) -> int:
    if embedding.of == "encoder":
        return tokens.media if embedding.pool == "none" else tokens.media_items
    if embedding.pool != "none":
        return 1
    output = max(tokens.output - 1, 0)  # the last generated token is never an input
    return {"prompt": tokens.prompt, "output": output, "all": tokens.prompt + output}[embedding.span]


def _logprob_bytes(alternatives: Any) -> int:
    return _LOGPROB_BYTES * (1 + (_VOCABULARY if alternatives == -1 else whole_number(alternatives, 0)))


def _kept_bytes(job: Job, source: "Source", stored: int) -> int:
    keep = job.output.keep
    heavy = [field.name for field in source.schema if _is_heavy(field.type)]
    if heavy and keep != "all" and not set(heavy) & set(keep or ()):
        return min(stored, 2048)
    return int(stored + min(stored * (_TEXT_EXPANSION - 1), _MAX_TEXT_BYTES))


def _stored_bytes_per_row(job: Job, source: "Source") -> int:
    # A file that source.limit cuts short has all its bytes and only some of its rows.
    whole = source.files[:-1] if source.num_rows == job.source.limit else source.files
    if rows := sum(file.num_rows for file in whole):
        return sum(file.num_bytes for file in whole) // rows
    sample = range(min(source.num_rows, _SAMPLE_ROWS))
    return sum(batch.table.nbytes for batch in source.read(sample)) // max(1, len(sample))


def _is_heavy(kind: pa.DataType) -> bool:
    """Whether a column may hold embedded media or tensors."""
    if isinstance(kind, pa.BaseExtensionType) or pa.types.is_binary(kind) or pa.types.is_large_binary(kind):
        return True
    children = [kind.field(n).type for n in range(kind.num_fields)]
    is_vector = not pa.types.is_struct(kind) and any(map(pa.types.is_floating, children))
    return is_vector or any(map(_is_heavy, children))

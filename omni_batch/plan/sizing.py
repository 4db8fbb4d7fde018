"""How many rows go into a part, from an estimate of a row's output."""

from math import prod
from typing import TYPE_CHECKING

import pyarrow as pa

from omni_batch.columns.table import TOKEN_BYTES, Tokens, Widths, column_bytes
from omni_batch.config import Job, Stage
from omni_batch.config.engine import whole_number

if TYPE_CHECKING:
    from omni_batch.sources import Source

PART_BYTES = 256 << 20
MAX_PART_ROWS = 50_000
USUAL_TOKENS = 1024  # of an answer with no limit, or of an image, clip or video

# Parts are sized before the model is loaded, so these are for a large one.
_WIDTHS = Widths(hidden=4096, encoder=4096, pooled=4096)
_SHORTEST_PROMPT, _LONGEST_PROMPT = 256, 8192
_TEXT_EXPANSION = 3  # of compressed text; media are compressed already
_MAX_TEXT_BYTES = 64 << 10
_SAMPLE_ROWS = 16
_USUAL_PIECES = 32


def choose_part_rows(job: Job, source: Source) -> int:
    if job.output.part_rows:
        return job.output.part_rows
    return max(1, min(MAX_PART_ROWS, PART_BYTES // output_bytes_per_row(job, source)))


def output_bytes_per_row(job: Job, source: Source) -> int:
    """A generous estimate for one input row, with all its samples."""
    stored = _stored_bytes_per_row(job, source)
    size = _kept_bytes(job, source, stored)
    text = stored * _TEXT_EXPANSION // TOKEN_BYTES
    prompt = min(max(text, _SHORTEST_PROMPT), _LONGEST_PROMPT)
    if any(_is_heavy(field.type) for field in source.schema):
        prompt = USUAL_TOKENS
    for stage in job.stages:
        output = whole_number(stage.sampling.get("max_tokens"), USUAL_TOKENS)
        size += sum(column_bytes(job, stage, _WIDTHS, Tokens(prompt, output, 1, _SHORTEST_PROMPT)).values())
    return size * prod(_outputs(stage, text) for stage in job.stages)


def _outputs(stage: Stage, text_tokens: int) -> int:
    """How many rows the stage makes of one."""
    pieces = _USUAL_PIECES if stage.split else 1
    if stage.split and stage.split.by == "tokens":
        pieces = int(text_tokens // stage.split.step) + 1
    return pieces * whole_number(stage.sampling.get("n"), 1)


def _kept_bytes(job: Job, source: Source, stored: int) -> int:
    keep = job.output.keep
    heavy = [field.name for field in source.schema if _is_heavy(field.type)]
    if heavy and keep != "all" and not set(heavy) & set(keep or ()):
        return min(stored, 2048)
    return int(stored + min(stored * (_TEXT_EXPANSION - 1), _MAX_TEXT_BYTES))


def _stored_bytes_per_row(job: Job, source: Source) -> int:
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

"""How many rows go into a part, which has to fit in memory while it is sealed."""

from typing import TYPE_CHECKING

import pyarrow as pa

from omni_batch.config import Job, Stage

if TYPE_CHECKING:
    from omni_batch.sources import Source

PART_BYTES = 256 << 20
MAX_PART_ROWS = 50_000

# The model is not loaded yet, so these are for a large one: 4,096 floats wide, with 256 positions.
_POOLED_BYTES = 16 << 10
_UNPOOLED_BYTES = 4 << 20
_USUAL_TOKENS = 1024
_TOKEN_BYTES = 4
_LOGPROB_BYTES = 24
_TEXT_EXPANSION = 3  # of compressed text; media are compressed already
_MAX_TEXT_BYTES = 64 << 10
_SAMPLE_ROWS = 16


def choose_part_rows(job: Job, source: "Source") -> int:
    if job.output.part_rows:
        return job.output.part_rows
    return max(1, min(MAX_PART_ROWS, PART_BYTES // output_bytes_per_row(job, source)))


def output_bytes_per_row(job: Job, source: "Source") -> int:
    """A generous estimate for one input row, with all its samples."""
    samples = int(job.stages[-1].sampling.get("n") or 1)
    return samples * (_kept_bytes(job, source) + sum(_added_bytes(job, stage) for stage in job.stages))


def _kept_bytes(job: Job, source: "Source") -> int:
    stored = _stored_bytes_per_row(job, source)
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


def _added_bytes(job: Job, stage: Stage) -> int:
    sampling = stage.sampling
    tokens = int(sampling.get("max_tokens") or _USUAL_TOKENS)
    included = {
        "prompt_token_ids": _USUAL_TOKENS * _TOKEN_BYTES,
        "rendered_prompt": _USUAL_TOKENS * _TOKEN_BYTES,
        "output_token_ids": tokens * _TOKEN_BYTES,
        "logprobs": tokens * _logprob_bytes(sampling.get("logprobs")),
        "prompt_logprobs": _USUAL_TOKENS * _logprob_bytes(sampling.get("prompt_logprobs")),
    }
    answer = tokens * _TOKEN_BYTES if stage.task == "generate" else _POOLED_BYTES
    vectors = sum(
        _UNPOOLED_BYTES if spec.pool == "none" else _POOLED_BYTES for spec in stage.embeddings.values()
    )
    return 128 + answer + vectors + sum(included.get(name, 0) for name in job.output.include)


def _logprob_bytes(alternatives: int | None) -> int:
    whole_vocabulary = 150_000
    return _LOGPROB_BYTES * (whole_vocabulary if alternatives == -1 else 1 + int(alternatives or 0))

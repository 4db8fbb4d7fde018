"""Every column that a stage can add, in order: its Arrow type, when it is present, and its size.

A new column is a field of `Answer`, and the line that gives it a value.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, NamedTuple, get_type_hints

import msgspec
import numpy as np
import pyarrow as pa

from omni_batch.columns.structured import answer_type, parse_answers
from omni_batch.config import Embedding, Job, Stage
from omni_batch.config.engine import splits_reasoning, whole_number
from omni_batch.prompts.rewrite import TOOL_CALLS
from omni_batch.vectors import BFLOAT16

TOKEN_BYTES = 4  # as an id, and about that as text
_SMALL_BYTES, _LOGPROB_BYTES = 8, 24
_LARGE_VOCABULARY = 150_000
_AS_OBJECTS = 12  # times a logprob's or a token id's size in Arrow


@dataclass(frozen=True)
class Widths:
    """Lengths of the model's vectors, which complete the output schema."""

    hidden: int = 1
    encoder: int = 1
    pooled: int = 1


class Tokens(NamedTuple):
    """The lengths of one sample."""

    prompt: int
    output: int
    media_items: int
    media: int


@dataclass(frozen=True)
class Column:
    type: pa.DataType | Callable[[Stage, Widths], pa.DataType]
    size: int | Callable[[Stage, Widths, Tokens], int]  # in bytes, before compression
    when: Callable[[Job, Stage], object] | None = None  # by default, where the stage's task names it
    is_optional: bool = False  # `output.include` must ask for it too
    asked_by: str | None = None  # or this key of `sampling` must
    is_objects: bool = False  # an answer holds a Python object for each item
    # For a column that is worked out from the other fields of the answers.
    derive: Callable[[Sequence[Answer], pa.DataType], pa.Array] | None = None


def _always(job: Job, stage: Stage) -> bool:
    return True


def _generates(job: Job, stage: Stage) -> bool:
    return stage.kind.generates


def _scores_tokens(job: Job, stage: Stage) -> bool:
    return stage.kind.scores_tokens


def _has_choices(job: Job, stage: Stage) -> bool:
    return stage.prompt.choices is not None


def _has_reasoning(job: Job, stage: Stage) -> bool:
    return stage.kind.generates and (splits_reasoning(stage.engine) or bool(stage.model.endpoint))


def _may_filter(job: Job, stage: Stage) -> bool:
    so_far = job.stages[: [each.name for each in job.stages].index(stage.name) + 1]
    return any(each.prompt.function or each.function for each in so_far) or bool(
        job.output.function and so_far == job.stages
    )


def _prompt_bytes(stage: Stage, widths: Widths, tokens: Tokens) -> int:
    return tokens.prompt * TOKEN_BYTES


def _output_bytes(stage: Stage, widths: Widths, tokens: Tokens) -> int:
    return tokens.output * TOKEN_BYTES


def _logprobs(option: str, span: str) -> Column:
    def size(stage: Stage, widths: Widths, tokens: Tokens) -> int:
        asked = stage.sampling.get(option)
        alternatives = _LARGE_VOCABULARY if asked == -1 else whole_number(asked, 0)
        return getattr(tokens, span) * _LOGPROB_BYTES * (1 + alternatives)

    token = [
        ("token_id", pa.int32()),
        ("token", pa.string()),
        ("logprob", pa.float32()),
        ("rank", pa.int32()),
    ]
    return Column(
        pa.list_(pa.struct([*token, ("top", pa.list_(pa.struct(token)))])),
        size,
        _generates,
        True,
        option,
        is_objects=True,
    )


def _top_tokens(kind: pa.DataType) -> Column:
    return Column(
        lambda stage, _: pa.list_(pa.list_(kind, stage.top_k)),
        lambda stage, _, tokens: 4 * stage.top_k * tokens.prompt,
        lambda _, stage: stage.top_k,
        is_optional=True,
        asked_by="logprobs",
    )


_TEXT, _IDS = pa.string(), pa.list_(pa.int32())
_COUNT = Column(pa.int32(), _SMALL_BYTES, _always)
_POOLED = Column(
    lambda _, widths: pa.list_(pa.float32(), widths.pooled), lambda _, widths, __: 4 * widths.pooled
)
_CHOICE_LOGPROBS = Column(pa.list_(pa.float64()), 4 * _SMALL_BYTES, _has_choices)
_LOSS_MASK = Column(pa.list_(pa.bool_()), lambda _, __, tokens: tokens.prompt // 8, _scores_tokens, True)
_TOKEN_LOGPROBS = Column(pa.list_(pa.float32()), _prompt_bytes, _scores_tokens, True)
_TURNS = Column(pa.list_(_TEXT), _output_bytes, lambda _, stage: stage.prompt.regenerate == "all")
_TOOL_CALLS = Column(TOOL_CALLS, _SMALL_BYTES, lambda _, stage: stage.kind.calls_tools)
_SEGMENT = {"start": pa.float64(), "end": pa.float64(), "text": _TEXT}
_DETAILED_SEGMENTS = pa.list_(pa.struct(_SEGMENT | {"tokens": _IDS, "avg_logprob": pa.float32()}))
_SPEECH = Column(
    pa.struct({"duration_s": pa.float64(), "language": _TEXT, "segments": _DETAILED_SEGMENTS}),
    _output_bytes,
    lambda _, stage: stage.kind.generates and (stage.prompt.transcribes or stage.prompt.request),
    is_optional=True,
)
_SEGMENTS = Column(
    pa.list_(pa.struct(_SEGMENT)),
    _output_bytes,
    lambda _, stage: stage.prompt.timestamps,
    is_objects=True,
)
_PARSED = Column(
    lambda stage, _: answer_type(stage.sampling),
    _output_bytes,
    lambda _, stage: answer_type(stage.sampling) is not None,
    derive=lambda answers, kind: parse_answers([each.generation for each in answers], kind),
)

Logprobs = list[dict[str, Any]]


class Answer(msgspec.Struct, gc=False):
    """One sample's values. A field that is left unset, as most are on a failed row, is null."""

    generation: Annotated[str | None, Column(_TEXT, _output_bytes)] = None
    finish_reason: Annotated[str | None, Column(_TEXT, _SMALL_BYTES)] = None
    embedding: Annotated[np.ndarray | None, _POOLED] = None
    label: Annotated[str | None, Column(_TEXT, _SMALL_BYTES)] = None
    probabilities: Annotated[np.ndarray | None, _POOLED] = None
    score: Annotated[float | None, Column(pa.float32(), _SMALL_BYTES)] = None
    logprob: Annotated[float | None, Column(pa.float64(), _SMALL_BYTES)] = None
    num_scored_tokens: Annotated[int | None, Column(pa.int32(), _SMALL_BYTES)] = None
    perplexity: Annotated[float | None, Column(pa.float64(), _SMALL_BYTES)] = None
    choice_logprobs: Annotated[list[float] | None, _CHOICE_LOGPROBS] = None
    choice: Annotated[int | None, Column(pa.int32(), _SMALL_BYTES, _has_choices)] = None
    answers: Annotated[list[str | None] | None, _TURNS] = None
    # The tokens of these two are among those counted for `generation`.
    reasoning: Annotated[str | None, Column(_TEXT, _SMALL_BYTES, _has_reasoning)] = None
    tool_calls: Annotated[list[dict[str, Any]] | None, _TOOL_CALLS] = None
    parsed: Annotated[None, _PARSED] = None
    segments: Annotated[list[dict[str, Any]] | None, _SEGMENTS] = None
    attempts: Annotated[int | None, Column(pa.int32(), _SMALL_BYTES, lambda _, stage: stage.retry)] = None
    accepted: Annotated[bool | None, Column(pa.bool_(), _SMALL_BYTES, lambda _, stage: stage.retry)] = None
    num_prompt_tokens: Annotated[int | None, _COUNT] = None
    num_output_tokens: Annotated[int | None, _COUNT] = None
    truncated: Annotated[bool | None, Column(pa.bool_(), _SMALL_BYTES, lambda _, s: s.prompt.truncate)] = None
    filtered: Annotated[bool, Column(pa.bool_(), _SMALL_BYTES, _may_filter)] = False
    error: Annotated[str | None, Column(_TEXT, _SMALL_BYTES, _always)] = None
    error_stage: Annotated[str | None, Column(_TEXT, _SMALL_BYTES, _always)] = None
    request_hash: Annotated[str | None, Column(_TEXT, 32, _always)] = None
    prompt_token_ids: Annotated[
        list[int] | None, Column(_IDS, _prompt_bytes, _always, True, is_objects=True)
    ] = None
    output_token_ids: Annotated[
        list[int] | None, Column(_IDS, _output_bytes, _generates, True, is_objects=True)
    ] = None
    logprobs: Annotated[Logprobs | None, _logprobs("logprobs", "output")] = None
    prompt_logprobs: Annotated[Logprobs | None, _logprobs("prompt_logprobs", "prompt")] = None
    rendered_prompt: Annotated[str | None, Column(_TEXT, _prompt_bytes, _always, True)] = None
    speech: Annotated[dict[str, Any] | None, _SPEECH] = None
    loss_mask: Annotated[np.ndarray | None, _LOSS_MASK] = None
    token_logprobs: Annotated[np.ndarray | None, _TOKEN_LOGPROBS] = None
    top_token_ids: Annotated[np.ndarray | None, _top_tokens(pa.int32())] = None
    top_logprobs: Annotated[np.ndarray | None, _top_tokens(pa.float32())] = None

    embeddings: dict[str, Any] | None = None  # by the names that the job gives them
    graded: dict[str, Any] | None = None  # with `retry`: the columns of the stage's function, by full name


COLUMNS: dict[str, Column] = {
    name: hint.__metadata__[0]
    for name, hint in get_type_hints(Answer, include_extras=True).items()
    if hasattr(hint, "__metadata__")
}
OPTIONAL = [name for name, column in COLUMNS.items() if column.is_optional]


def included(job: Job, stage: Stage) -> frozenset[str]:
    """The optional columns of a stage. Asking vLLM for logprobs is asking to see them."""
    return frozenset(
        name
        for name in OPTIONAL
        if (name in job.output.include or stage.sampling.get(COLUMNS[name].asked_by or "") is not None)
        and _applies(name, job, stage)
    )


def stage_columns(job: Job, stage: Stage) -> list[tuple[str, Column]]:
    """Without their prefix. A name comes twice if the job has given it to an embedding."""
    wanted = included(job, stage)
    own = [
        (name, column)
        for name, column in COLUMNS.items()
        if (name in wanted if column.is_optional else _applies(name, job, stage))
    ]
    return own + [(name, _embedding_column(each)) for name, each in stage.embeddings.items()]


def column_types(job: Job, stage: Stage, widths: Widths) -> list[tuple[str, pa.DataType]]:
    columns = stage_columns(job, stage)
    return [(name, each.type(stage, widths) if callable(each.type) else each.type) for name, each in columns]


def column_bytes(
    job: Job, stage: Stage, widths: Widths, tokens: Tokens, as_answer: bool = False
) -> dict[str, int]:
    """What one sample takes in each of a stage's columns, by full name: in Arrow, or in an `Answer`."""
    sizes = {}
    for name, each in stage_columns(job, stage):
        size = each.size(stage, widths, tokens) if callable(each.size) else each.size
        sizes[job.prefix(stage) + name] = size * (_AS_OBJECTS if as_answer and each.is_objects else 1)
    return sizes


def _applies(name: str, job: Job, stage: Stage) -> bool:
    when = COLUMNS[name].when
    return bool(when(job, stage)) if when else name in stage.kind.columns


def _embedding_column(embedding: Embedding) -> Column:
    number = BFLOAT16 if embedding.dtype == "bfloat16" else pa.type_for_alias(embedding.dtype)

    def width(widths: Widths) -> int:
        return int(getattr(widths, embedding.of)) * len(embedding.layers)

    def kind(stage: Stage, widths: Widths) -> pa.DataType:
        vector = pa.list_(number, width(widths))
        vectors = pa.list_(vector) if embedding.pool == "none" else vector
        return pa.list_(vectors) if embedding.of == "encoder" else vectors

    def size(stage: Stage, widths: Widths, tokens: Tokens) -> int:
        output = max(tokens.output - 1, 0)  # the last generated token is never an input
        if embedding.of == "encoder":
            count = tokens.media if embedding.pool == "none" else tokens.media_items
        else:
            positions = {"prompt": tokens.prompt, "output": output, "all": tokens.prompt + output}
            count = positions[embedding.span] if embedding.pool == "none" else 1
        return int(count * width(widths) * number.byte_width)

    return Column(kind, size)

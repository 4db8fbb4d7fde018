"""The output's columns: which there are, their types, and results turned into them."""

import json
from collections.abc import Sequence, Set
from typing import Any

import numpy as np
import pyarrow as pa

from omni_batch.backend.messages import Widths
from omni_batch.columns.structured import answer_type, parse_answers
from omni_batch.config import Embedding, Job, Stage
from omni_batch.errors import JobError, suggest
from omni_batch.prompts import heavy_columns, shaped_schema
from omni_batch.prompts.values import nested_types

_INTERNAL = ("__index", "__conversation")  # carried beside the output's columns until they are written
_TOKEN = [("token_id", pa.int32()), ("token", pa.string()), ("logprob", pa.float32()), ("rank", pa.int32())]
_LOGPROBS = pa.list_(pa.struct([*_TOKEN, ("top", pa.list_(pa.struct(_TOKEN)))]))
_OPTIONAL = {
    "prompt_token_ids": pa.list_(pa.int32()),
    "output_token_ids": pa.list_(pa.int32()),
    "logprobs": _LOGPROBS,
    "prompt_logprobs": _LOGPROBS,
    "rendered_prompt": pa.string(),
}


def included(job: Job, stage: Stage) -> frozenset[str]:
    """The optional columns of a stage. Asking vLLM for logprobs is asking to see them."""
    if stage.task != "generate":
        return frozenset(job.output.include) & {"prompt_token_ids", "rendered_prompt"}
    asked = [name for name in ("logprobs", "prompt_logprobs") if stage.sampling.get(name) is not None]
    return frozenset([*job.output.include, *asked])


def kept_columns(job: Job, source: pa.Schema) -> list[str]:
    keep = job.output.keep
    if keep == "all":
        return source.names
    if keep is None:
        heavy = set().union(*(heavy_columns(source, stage.prompt) for stage in job.stages))
        is_in_place = (
            job.output.conversation and job.output.conversation == job.conversation_stage.prompt.messages
        )
        replaced = job.output.conversation if is_in_place and not job.output.prefix else None
        return [name for name in source.names if name not in heavy and name != replaced]
    for name in keep:
        if name not in source.names:
            raise JobError(
                f"output.keep: the source has no column {name!r}.{suggest(name, source.names)} "
                f"Its columns are {', '.join(source.names)}."
            )
    return list(dict.fromkeys(keep))


def kept_names(job: Job, source: pa.Schema) -> dict[str, str]:
    """Each kept column's name in the output."""
    added = [*identity_fields(job), *function_fields(job)]
    added += [field for stage in job.stages for field in stage_fields(job, stage, Widths())]
    conversation = [job.output.prefix + job.output.conversation] if job.output.conversation else []
    names = input_names(source, {*(field.name for field in added), *conversation, *_INTERNAL})
    return {name: names[name] for name in kept_columns(job, source)}


def input_names(source: pa.Schema, taken: Set[str]) -> dict[str, str]:
    """A name for each input column. One that the run has taken gets `input_` before it until it is free."""
    names, used = {name: name for name in source.names}, {*source.names, *taken}
    for name in sorted(taken & names.keys()):
        while names[name] in used:
            names[name] = f"input_{names[name]}"
        used.add(names[name])
    return names


def identity_fields(job: Job) -> list[pa.Field]:
    types = {"source_file": pa.string(), "source_row": pa.int64(), "sample": pa.int32()}
    return [pa.field(job.output.prefix + name, kind) for name, kind in types.items()]


def stage_fields(job: Job, stage: Stage, widths: Widths) -> list[pa.Field]:
    return [pa.field(job.prefix(stage) + name, kind) for name, kind in _stage_types(job, stage, widths)]


def function_fields(job: Job) -> list[pa.Field]:
    declared = job.output.function.fields if job.output.function else []
    return [field.with_name(job.output.prefix + field.name) for field in declared]


def output_schema(job: Job, source: pa.Schema, added: Sequence[pa.Field]) -> pa.Schema:
    """`added` are the fields of every stage."""
    kept = kept_names(job, source)
    added = [*identity_fields(job), *added, *_conversation_fields(job, source), *function_fields(job)]
    names = [field.name for field in added]
    for name in names:
        if names.count(name) > 1 or name in _INTERNAL:
            raise JobError(
                f"two output columns are named {name!r}. Rename yours in embeddings, "
                "output.conversation or output.function.columns."
            )
    fields = [source.field(name).with_name(new) for name, new in kept.items()]
    return pa.schema([*fields, *added], _features_of(source, kept))


def result_columns(
    job: Job, stage: Stage, widths: Widths, samples: list[dict[str, Any]]
) -> dict[str, pa.Array]:
    """A key that a sample lacks, as most are on a failed row, becomes null."""
    columns = {}
    for name, kind in _stage_types(job, stage, widths):
        if name == "parsed":
            array = parse_answers([sample.get("generation") for sample in samples], kind)
        elif name == "filtered":
            array = pa.array([name in sample for sample in samples], kind)
        elif name in stage.embeddings or pa.types.is_fixed_size_list(kind):
            array = _vectors([sample.get(name) for sample in samples], kind)
        else:
            array = pa.array([sample.get(name) for sample in samples], kind)
        columns[job.prefix(stage) + name] = array
    return columns


def _conversation_fields(job: Job, source: pa.Schema) -> list[pa.Field]:
    if not job.output.conversation:
        return []
    prompt = job.conversation_stage.prompt
    schema = shaped_schema(prompt, source)
    if prompt.messages not in schema.names:
        raise JobError(f"output.conversation: the source has no column {prompt.messages!r} to write back.")
    kind = schema.field(prompt.messages).type
    for turn in filter(pa.types.is_struct, nested_types(kind)):
        if "user" in turn.names and {"assistant", "role", "from", "messages"}.isdisjoint(turn.names):
            raise JobError(
                f"output.conversation: the turns of {prompt.messages!r} have no `assistant` field."
            )
    return [pa.field(job.output.prefix + job.output.conversation, kind)]


def _may_filter(job: Job, stage: Stage) -> bool:
    so_far = job.stages[: [each.name for each in job.stages].index(stage.name) + 1]
    return any(each.prompt.function for each in so_far) or bool(job.output.function and so_far == job.stages)


def _stage_types(job: Job, stage: Stage, widths: Widths) -> list[tuple[str, pa.DataType]]:
    vector = pa.list_(pa.float32(), widths.pooled)
    types = {
        "generate": [("generation", pa.string()), ("finish_reason", pa.string())],
        "embed": [("embedding", vector)],
        "classify": [("label", pa.string()), ("probabilities", vector)],
        "score": [("score", pa.float32())],
    }[stage.task]
    if stage.prompt.regenerate == "all":
        types.append(("answers", pa.list_(pa.string())))
    if stage.task == "generate" and stage.engine.get("reasoning_parser"):
        types.append(("reasoning", pa.string()))
    if (parsed := answer_type(stage.sampling)) is not None:
        types.append(("parsed", parsed))
    types += [("num_prompt_tokens", pa.int32()), ("num_output_tokens", pa.int32())]
    if stage.prompt.truncate:
        types.append(("truncated", pa.bool_()))
    if _may_filter(job, stage):
        types.append(("filtered", pa.bool_()))
    types += [("error", pa.string()), ("error_stage", pa.string()), ("request_hash", pa.string())]
    types += [(name, kind) for name, kind in _OPTIONAL.items() if name in included(job, stage)]
    return types + [(name, _embedding_type(each, widths)) for name, each in stage.embeddings.items()]


def _embedding_type(embedding: Embedding, widths: Widths) -> pa.DataType:
    kind = pa.list_(pa.type_for_alias(embedding.dtype), getattr(widths, embedding.of))
    if embedding.pool == "none":
        kind = pa.list_(kind)
    return pa.list_(kind) if embedding.of == "encoder" else kind


def _vectors(values: Sequence[Any] | np.ndarray, kind: pa.DataType) -> pa.Array:
    """NumPy arrays, lists of them or None, as Arrow lists whose numbers are never Python objects."""
    if isinstance(values, np.ndarray):
        return pa.FixedSizeListArray.from_arrays(pa.array(values.reshape(-1), kind.value_type), type=kind)
    missing = pa.array([value is None for value in values], pa.bool_())
    if pa.types.is_fixed_size_list(kind):
        blank = np.zeros(kind.list_size, kind.value_type.to_pandas_dtype())
        numbers = np.concatenate([blank[:0], *(blank if value is None else value for value in values)])
        return pa.FixedSizeListArray.from_arrays(pa.array(numbers, kind.value_type), type=kind, mask=missing)
    lists = [() if value is None else value for value in values]
    offsets = pa.array(np.cumsum([0, *map(len, lists)]), pa.int32())
    matrices = [each for each in lists if isinstance(each, np.ndarray)]
    items = np.concatenate(matrices) if matrices else [item for each in lists for item in each]
    return pa.ListArray.from_arrays(offsets, _vectors(items, kind.value_type), type=kind, mask=missing)


def _features_of(source: pa.Schema, kept: dict[str, str]) -> dict[str, str] | None:
    """The `datasets` features of the kept columns. Other metadata, such as pandas', describes the input."""
    stored = json.loads((source.metadata or {}).get(b"huggingface", "{}"))
    features = {
        kept[name]: each for name, each in stored.get("info", {}).get("features", {}).items() if name in kept
    }
    return {"huggingface": json.dumps({"info": {"features": features}})} if features else None

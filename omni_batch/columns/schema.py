"""A job's output schema: the kept input columns, each row's identity, and what the stages add."""

import json
from collections.abc import Sequence, Set

import pyarrow as pa

from omni_batch.arrow.types import nested_types
from omni_batch.columns.table import Widths, column_types
from omni_batch.config import Job, Stage
from omni_batch.errors import JobError, suggest
from omni_batch.prompts import heavy_columns, shaped_schema

_INTERNAL = ("__index", "__conversation")  # carried beside the output's columns until they are written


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
    added = [*identity_fields(job), *function_fields(job), *all_stage_fields(job)]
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
    return [pa.field(job.prefix(stage) + name, kind) for name, kind in column_types(job, stage, widths)]


def all_stage_fields(job: Job) -> list[pa.Field]:
    """Before a model is known, so the lengths of vectors are placeholders."""
    return [field for stage in job.stages for field in stage_fields(job, stage, Widths())]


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


def _features_of(source: pa.Schema, kept: dict[str, str]) -> dict[str, str] | None:
    """The `datasets` features of the kept columns. Other metadata, such as pandas', describes the input."""
    stored = json.loads((source.metadata or {}).get(b"huggingface", "{}"))
    features = {
        kept[name]: each for name, each in stored.get("info", {}).get("features", {}).items() if name in kept
    }
    return {"huggingface": json.dumps({"info": {"features": features}})} if features else None

"""A job's output schema: the kept input columns, each row's identity, and what the stages add."""

import json
from collections.abc import Sequence, Set

import pyarrow as pa

from omni_batch.arrow.types import nested_types
from omni_batch.columns.table import Widths, column_types
from omni_batch.config import Job, Stage
from omni_batch.config.building import Split
from omni_batch.errors import JobError, suggest
from omni_batch.prompts import heavy_columns, shaped_schema
from omni_batch.prompts.rewrite import with_room_for_calls
from omni_batch.prompts.templates import require_column

# Carried beside the output's columns until they are written.
_INTERNAL = ("__index", "__conversation", "__branch", "__branches")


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
    """A name for each input column. On a clash, `input_` is prefixed until the name is unique."""
    names, used = {name: name for name in source.names}, {*source.names, *taken}
    for name in sorted(taken & names.keys()):
        while names[name] in used:
            names[name] = f"input_{names[name]}"
        used.add(names[name])
    return names


def identity_fields(job: Job) -> list[pa.Field]:
    types = {"source_file": pa.string(), "source_row": pa.int64(), "sample": pa.int32()}
    return [pa.field(job.output.prefix + name, kind) for name, kind in types.items()]


def piece_fields(job: Job, stage: Stage) -> list[pa.Field]:
    if not stage.split:
        return []
    place = pa.float64() if stage.split.by == "seconds" else pa.int64()
    types = {"piece": pa.int32(), "piece_start": place, "piece_end": place}
    return [pa.field(job.prefix(stage) + name, kind) for name, kind in types.items()]


def answer_fields(job: Job, stage: Stage, widths: Widths) -> list[pa.Field]:
    return [pa.field(job.prefix(stage) + name, kind) for name, kind in column_types(job, stage, widths)]


def graded_fields(job: Job, stage: Stage) -> list[pa.Field]:
    """The fields that the stage's function adds."""
    declared = stage.function.fields if stage.function else []
    return [field.with_name(job.prefix(stage) + field.name) for field in declared]


def stage_fields(job: Job, stage: Stage, widths: Widths) -> list[pa.Field]:
    return [*piece_fields(job, stage), *answer_fields(job, stage, widths), *graded_fields(job, stage)]


def earlier_fields(
    job: Job, number: int, is_gathered: bool = True, widths: Sequence[Widths] = ()
) -> pa.Schema:
    """The columns of the stages before this one, as it sees them after any gathering of its own."""
    fields: list[pa.Field] = []
    single = 0  # how many of them have one value for each input row
    for before, stage in enumerate(job.stages[: number + 1]):
        if stage.gather and (before < number or is_gathered):
            fields[single:] = [field.with_type(pa.list_(field.type)) for field in fields[single:]]
            single = len(fields)
        if before < number:
            fields += stage_fields(job, stage, widths[before] if widths else Widths())
            single = single if job.branching(before).multiplies else len(fields)
    return pa.schema(fields)


def all_stage_fields(job: Job, widths: Sequence[Widths] = ()) -> list[pa.Field]:
    """With no `widths`, as before a model is known, the lengths of vectors are placeholders."""
    own = stage_fields(job, job.stages[-1], widths[-1] if widths else Widths())
    return [*earlier_fields(job, len(job.stages) - 1, widths=widths), *own]


def stored_names(job: Job, number: int) -> list[str]:
    """The columns in the parts of a stage that is not the last."""
    earlier = earlier_fields(job, number).names if job.branching(number).carries else []
    return [*earlier, *(field.name for field in stage_fields(job, job.stages[number], Widths()))]


def view_names(job: Job, number: int, source: pa.Schema) -> dict[str, str]:
    """What a stage calls each input column."""
    pieces = piece_fields(job, job.stages[number])
    return input_names(source, {*earlier_fields(job, number).names, *(field.name for field in pieces)})


def stage_view(job: Job, number: int, source: pa.Schema, is_split: bool = True) -> pa.Schema:
    """The columns that a stage's prompt sees. Its `when` sees them before the stage's own split."""
    names = view_names(job, number, source)
    fields = [*(field.with_name(names[field.name]) for field in source), *earlier_fields(job, number)]
    fields += piece_fields(job, job.stages[number]) if is_split else []
    schema = pa.schema(fields, source.metadata)
    for split in _splits(job, number):
        if is_split or split is not job.stages[number].split:
            require_column(schema, split.column, "split.column")
            schema = _with_pieces(schema, split)
    return schema


def _splits(job: Job, number: int) -> list[Split]:
    return [split for each in job.branching(number).split_stages if (split := job.stages[each].split)]


def _with_pieces(schema: pa.Schema, split: Split) -> pa.Schema:
    """A split media column holds placeholder names for its excerpts until the prompt is built."""
    field = schema.field(split.column)
    kind, is_list = field.type, isinstance(field.type, pa.ListType | pa.LargeListType | pa.FixedSizeListType)
    if split.cuts_media:
        kind = pa.list_(pa.string())
    elif split.by == "items" and is_list:
        kind = kind.value_type if split.length == 1 else pa.list_(kind.value_type)
    elif split.by == "items" or kind not in (pa.string(), pa.large_string()):
        wanted = "a list" if split.by == "items" else "text"
        raise JobError(
            f"split.by: {split.by} needs {wanted}, and the column {split.column!r} is of type {kind}."
        )
    return schema.set(schema.get_field_index(split.column), pa.field(split.column, kind))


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
                "output.conversation or a function's columns."
            )
    # A split text or list is kept as its pieces. Repeating the whole for each would take quadratic space.
    last = len(job.stages) - 1
    view, seen_as = stage_view(job, last, source), view_names(job, last, source)
    cut = {split.column for split in _splits(job, last) if not split.cuts_media}
    fields = [
        (view.field(seen_as[name]) if seen_as[name] in cut else source.field(name)).with_name(new)
        for name, new in kept.items()
    ]
    unchanged = {name: new for name, new in kept.items() if seen_as[name] not in cut}
    return pa.schema([*fields, *added], _features_of(source, unchanged))


def _conversation_fields(job: Job, source: pa.Schema) -> list[pa.Field]:
    if not job.output.conversation:
        return []
    prompt = job.conversation_stage.prompt
    schema = shaped_schema(
        prompt, stage_view(job, len(job.stages) - 1, source) if _splits(job, -1) else source
    )
    if prompt.messages not in schema.names:
        raise JobError(f"output.conversation: the source has no column {prompt.messages!r} to write back.")
    kind = schema.field(prompt.messages).type
    for turn in filter(pa.types.is_struct, nested_types(kind)):
        if "user" in turn.names and {"assistant", "role", "from", "messages"}.isdisjoint(turn.names):
            raise JobError(
                f"output.conversation: the turns of {prompt.messages!r} have no `assistant` field."
            )
    kind = with_room_for_calls(kind) if job.conversation_stage.kind.calls_tools else kind
    return [pa.field(job.output.prefix + job.output.conversation, kind)]


def _features_of(source: pa.Schema, kept: dict[str, str]) -> dict[str, str] | None:
    """The `datasets` features of the kept columns. Other metadata, such as pandas', describes the input."""
    stored = json.loads((source.metadata or {}).get(b"huggingface", "{}"))
    features = {
        kept[name]: each for name, each in stored.get("info", {}).get("features", {}).items() if name in kept
    }
    return {"huggingface": json.dumps({"info": {"features": features}})} if features else None

"""One schema for all of a source's files, and tables cast to it."""

import json
from collections.abc import Iterable, Mapping
from typing import Any

import pyarrow as pa

from omni_batch.arrow.types import with_children, without_views
from omni_batch.errors import JobError
from omni_batch.sources.values import merge_types

FEATURES_KEY = b"huggingface"


def features_of(schema: pa.Schema) -> dict[str, Any]:
    """The `datasets` features in a schema's metadata, by column."""
    described = json.loads((schema.metadata or {}).get(FEATURES_KEY, b"{}"))
    return described.get("info", {}).get("features") or {}


def with_features(schema: pa.Schema, features: Mapping[str, Any]) -> pa.Schema:
    """The schema with these features of its columns as its only metadata."""
    kept = {name: features[name] for name in schema.names if name in features}
    if not kept:
        return schema.remove_metadata()
    return schema.with_metadata({FEATURES_KEY: json.dumps({"info": {"features": kept}})})


def with_declared_features(schema: pa.Schema, declared: pa.Schema | None) -> pa.Schema:
    """The schema with a dataset card's features, for the columns stored as the card says."""
    if declared is None:
        return schema
    fitting = {
        name: feature
        for name, feature in features_of(declared).items()
        if name in schema.names and schema.field(name).type == declared.field(name).type
    }
    own = features_of(schema)
    labels = {name: feature for name, feature in own.items() if _class_names(feature)}  # as they are numbered
    return with_features(schema, own | fitting | labels)


def select(schema: pa.Schema, columns: Iterable[str]) -> pa.Schema:
    return with_features(pa.schema([schema.field(name) for name in columns]), features_of(schema))


def unify(schemas: Mapping[str, pa.Schema], declared: bool) -> pa.Schema:
    """The schema that holds every file's rows. `schemas` is by file name.

    Inferred types always merge. Declared ones are only widened: a real conflict is the user's to settle.
    """
    fields: dict[str, pa.Field] = {}
    first_file: dict[str, str] = {}
    for file, schema in schemas.items():
        for field in map(_with_wide_indices, map(without_views, schema)):
            if schema.names.count(field.name) > 1:
                raise JobError(f"source.path: {file} has two columns named {field.name!r}. Rename one.")
            known = fields.setdefault(field.name, field)
            if field.name not in first_file or pa.types.is_null(known.type):
                first_file[field.name] = file
            try:
                merged = (_widen if declared else merge_types)(known.type, field.type)
            except pa.ArrowException:
                raise JobError(
                    f"source.path: column {field.name!r} is {known.type} in {first_file[field.name]} but "
                    f"{field.type} in {file}. Run these files as separate jobs, or give them one type."
                ) from None
            fields[field.name] = known.with_type(merged).with_nullable(True)  # a bad row is all null

    # A feature describes one storage type, so it is taken from a file that has the final type.
    features: dict[str, Any] = {}
    for file, schema in schemas.items():
        for name, feature in features_of(schema).items():
            if name in schema.names and schema.field(name).type == fields[name].type:
                known_feature = features.setdefault(name, feature)
                if _class_names(known_feature) != _class_names(feature):
                    raise JobError(
                        f"source.path: column {name!r} has other class names in {file} than in the files "
                        "before it. Run these files as separate jobs."
                    )
    return with_features(pa.schema(fields.values()), features)


def conform(table: pa.Table, schema: pa.Schema) -> pa.Table:
    """The table with exactly this schema; columns that it lacks are null."""
    if not schema.names:
        return table.select([])
    present = set(table.column_names)
    columns = [
        table[field.name] if field.name in present else pa.nulls(table.num_rows, field.type)
        for field in schema
    ]
    return pa.Table.from_arrays(columns, schema=schema)


def _with_wide_indices(field: pa.Field) -> pa.Field:
    """pandas gives categories the narrowest index, which overflows when several files' rows are joined."""
    kind = field.type
    if pa.types.is_dictionary(kind) and kind.index_type.bit_width < 32:
        return field.with_type(pa.dictionary(pa.int32(), kind.value_type, kind.ordered))
    return with_children(field, _with_wide_indices)


def _widen(first: pa.DataType, second: pa.DataType) -> pa.DataType:
    if first == second:
        return first
    if pa.types.is_dictionary(first) != pa.types.is_dictionary(second):
        first, second = (
            kind.value_type if pa.types.is_dictionary(kind) else kind for kind in (first, second)
        )
    both = [pa.schema({"column": first}), pa.schema({"column": second})]
    return pa.unify_schemas(both, promote_options="permissive").field(0).type


def _class_names(feature: Any) -> Any:
    return (
        feature.get("names") if isinstance(feature, dict) and feature.get("_type") == "ClassLabel" else None
    )

"""Walking nested Arrow types, and replacing those that Arrow's own kernels cannot handle."""

from collections.abc import Callable, Iterator

import pyarrow as pa


def nested_types(kind: pa.DataType) -> Iterator[pa.DataType]:
    """The type and every type inside it."""
    yield kind
    if isinstance(kind, pa.BaseExtensionType):
        yield from nested_types(kind.storage_type)
    for index in range(kind.num_fields):
        yield from nested_types(kind.field(index).type)


def with_children(field: pa.Field, change: Callable[[pa.Field], pa.Field]) -> pa.Field:
    """The field with `change` applied to its struct's fields or its list's items."""
    kind = field.type
    if pa.types.is_struct(kind):
        return field.with_type(pa.struct(map(change, kind)))
    if pa.types.is_large_list(kind):
        return field.with_type(pa.large_list(change(kind.value_field)))
    if pa.types.is_list(kind) or pa.types.is_fixed_size_list(kind):
        return field.with_type(pa.list_(change(kind.value_field), getattr(kind, "list_size", -1)))
    return field


def without_views(field: pa.Field) -> pa.Field:
    """Polars writes view types, on which Arrow can neither run `take` nor copy just a slice."""
    if pa.types.is_string_view(field.type):
        return field.with_type(pa.large_string())
    if pa.types.is_binary_view(field.type):
        return field.with_type(pa.large_binary())
    return with_children(field, without_views)


def table_without_views(table: pa.Table) -> pa.Table:
    schema = pa.schema(map(without_views, table.schema), table.schema.metadata)
    return table if schema == table.schema else table.cast(schema)

"""Folder names such as `lang=en` as columns, as pyarrow reads Hive partitions."""

import re
from collections.abc import Iterable
from urllib.parse import unquote

import pyarrow as pa

_NULL = "__HIVE_DEFAULT_PARTITION__"

Partition = dict[str, str | None]


def partition_of(name: str) -> Partition:
    """The keys and values in the folders of a file's name."""
    folders = (folder.partition("=") for folder in name.split("/")[:-1])
    return {
        unquote(key): None if value == _NULL else unquote(value)
        for key, equals, value in folders
        if key and equals
    }


def partition_types(partitions: Iterable[Partition]) -> dict[str, pa.DataType]:
    """A key is `int32` if all its values are, and else text."""
    types: dict[str, pa.DataType] = {}
    for partition in partitions:
        for key, value in partition.items():
            if value is None or (re.fullmatch(r"-?[0-9]{1,10}", value) and abs(int(value)) < 2**31):
                types.setdefault(key, pa.int32())
            else:
                types[key] = pa.string()
    return types


def with_partition(table: pa.Table, partition: Partition) -> pa.Table:
    """The values are added as text, for the caller to cast."""
    for key, value in partition.items():
        column = pa.repeat(pa.scalar(value, pa.string()), table.num_rows)
        others = [name for name in table.column_names if name != key]  # text readers fill it with nulls
        table = table.select(others).append_column(key, column)
    return table

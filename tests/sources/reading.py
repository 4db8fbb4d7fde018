"""Short ways to write a source and read it back."""

import io
import json
import tarfile

import pyarrow as pa
import pyarrow.parquet as pq

from omni_batch.config.schema import SourceConfig
from omni_batch.sources import open_source


def opened(path=None, known=None, **keys):
    if path is not None:
        keys["path"] = [str(one) for one in path] if isinstance(path, list) else str(path)
    return open_source(SourceConfig(**keys), known)


def rows_of(source, rows=None, columns=None):
    batches = source.read(range(source.num_rows) if rows is None else rows, columns)
    return [row for batch in batches for row in batch.table.to_pylist()]


def errors_of(source):
    batches = source.read(range(source.num_rows))
    return {batch.first_index + at: cause for batch in batches for at, cause in batch.errors.items()}


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def jsonl(rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


def tar(members):
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w") as archive:
        for name, content in members:
            header = tarfile.TarInfo(name)
            header.size = len(content)
            archive.addfile(header, io.BytesIO(content))
    return packed.getvalue()


def parquet(table, **options):
    packed = io.BytesIO()
    pq.write_table(pa.table(table), packed, **options)
    return packed.getvalue()

"""Parquet, a page at a time, however large its row groups are."""

from collections.abc import Iterator

import pyarrow as pa
import pyarrow.parquet as pq

from omni_batch.sources.reader import BATCH_BYTES, BATCH_ROWS, Batch, FileReader, Scan, blank, unreadable
from omni_batch.sources.storage import BUFFER_BYTES

PROBE_ROWS = 8
BLOB_ROWS = 256  # bounds the batch in which large blobs first follow small ones


class ParquetReader(FileReader):
    def scan(self, limit: int | None) -> Scan:
        with self.file.open() as stored:
            parquet = pq.ParquetFile(stored, pre_buffer=False)
            # Some writers leave the footer's own total at 0.
            groups = map(parquet.metadata.row_group, range(parquet.num_row_groups))
            return Scan(sum(group.num_rows for group in groups), parquet.schema_arrow)

    def read(self, scan: Scan, start: int, schema: pa.Schema) -> Iterator[Batch]:
        columns = [name for name in schema.names if name in scan.schema.names]
        if not columns:
            yield Batch(blank(scan.num_rows - start))
            return
        with self.file.open() as stored:
            # By default Arrow loads whole column chunks, and keeps them until the file is closed.
            parquet = pq.ParquetFile(
                stored, buffer_size=BUFFER_BYTES, pre_buffer=False, page_checksum_verification=True
            )
            for group in range(parquet.num_row_groups):
                num_rows = parquet.metadata.row_group(group).num_rows
                if start < num_rows:
                    yield from _read_group(parquet, group, columns, start)
                start = max(0, start - num_rows)


def _read_group(parquet: pq.ParquetFile, group: int, columns: list[str], start: int) -> Iterator[Batch]:
    num_rows = parquet.metadata.row_group(group).num_rows
    max_rows = BATCH_ROWS
    while start < num_rows:
        try:
            position = 0
            for batch in _decode(parquet, group, columns, max_rows):
                position += batch.num_rows
                if position > start:
                    batch.validate(full=True)
                    yield Batch(pa.Table.from_batches([batch.slice(batch.num_rows - (position - start))]))
                    start = position
            if start < num_rows:
                raise pa.ArrowInvalid("it ends early")
        except MemoryError:
            raise
        except (pa.ArrowException, OSError) as error:
            if _is_too_large(error) and max_rows > 1:
                max_rows = max(1, max_rows // 32)
                continue
            yield from unreadable(num_rows - start, f"row group {group} is corrupt: {str(error).strip()}")
            return


def _decode(
    parquet: pq.ParquetFile, group: int, columns: list[str], max_rows: int
) -> Iterator[pa.RecordBatch]:
    """Each batch is sized from the one before: the footer's sizes hide what dictionaries expand to."""
    metadata = parquet.metadata.row_group(group)
    leaves = [index for index, path in enumerate(parquet.reader.column_paths) if path[0] in columns]
    if any(_holds_blobs(parquet.schema.column(index)) for index in leaves):
        max_rows = min(max_rows, BLOB_ROWS)
    stored_bytes = sum(metadata.column(index).total_uncompressed_size for index in leaves)
    max_rows = max(1, min(max_rows, BATCH_BYTES * metadata.num_rows // max(stored_bytes, 1)))
    for batch in parquet.iter_batches(min(PROBE_ROWS, max_rows), [group], columns, use_threads=False):
        fitting = BATCH_BYTES * batch.num_rows // max(batch.get_total_buffer_size(), 1)
        parquet.reader.set_batch_size(max(1, min(fitting, max_rows, 32 * batch.num_rows)))
        yield batch


def _holds_blobs(leaf: pq.ColumnSchema) -> bool:
    return leaf.physical_type == "BYTE_ARRAY" and leaf.logical_type.type == "NONE"


def _is_too_large(error: Exception) -> bool:
    """Arrow's ways of saying that a nested column passed 2 GB within one batch."""
    return isinstance(error, pa.ArrowNotImplementedError | pa.ArrowCapacityError) or "offset overflow" in str(
        error
    )

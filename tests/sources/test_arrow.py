import pickle

import pyarrow as pa
import pytest

from omni_batch.sources.reader import BATCH_BYTES
from tests.sources.reading import errors_of, opened, rows_of, write


def saved(path, table, rows=None, **options):
    with pa.ipc.new_file(str(path), table.schema, options=pa.ipc.IpcWriteOptions(**options)) as writer:
        writer.write_table(table, rows)
    return path


def test_a_huge_record_batch_is_not_loaded_whole(tmp_path):
    path = saved(tmp_path / "a.arrow", pa.table({"blob": pa.repeat(b"x" * 50_000, 3000), "n": range(3000)}))
    source, before = opened(path), pa.total_allocated_bytes()
    held = [pa.total_allocated_bytes() - before for _ in source.read(range(3000), ["blob"])]
    assert max(held) < 3 * BATCH_BYTES


@pytest.mark.parametrize("compression", [None, "zstd"])
def test_view_columns_come_in_batches_that_stand_alone(tmp_path, compression):
    texts = pa.array([f"{n:1000}" for n in range(40_000)], pa.string_view())
    table = pa.table({"text": texts, "nested": pa.StructArray.from_arrays([texts], ["text"])})
    [batch] = opened(saved(tmp_path / "a.feather", table, compression=compression)).read(range(5, 105))
    assert batch.table.to_pylist() == table.slice(5, 100).to_pylist()
    assert len(pickle.dumps(batch)) < BATCH_BYTES


def test_a_corrupt_record_batch_is_bad_rows(tmp_path):
    path = saved(tmp_path / "a.arrow", pa.table({"text": ["first", "second", "third"]}), rows=1)
    source = opened(write(path, path.read_bytes().replace(b"second", b"\xff" * 6)))
    assert [row["text"] for row in rows_of(source)] == ["first", None, "third"]
    assert list(errors_of(source)) == [1]

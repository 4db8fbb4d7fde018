import random

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from omni_batch.errors import JobError
from omni_batch.sources import storage
from omni_batch.sources.reader import BATCH_BYTES
from tests.sources.reading import errors_of, opened, parquet, rows_of, write


def test_a_huge_row_group_is_streamed(tmp_path):
    rng = random.Random(0)
    cells = pa.array([rng.randbytes(1 << 16) for _ in range(256)])
    table = pa.table({"blob": pa.chunked_array([cells] * 16)})  # 256 MB
    pq.write_table(table, tmp_path / "a.parquet", compression=None, use_dictionary=False, write_batch_size=16)
    source, before = opened(tmp_path), pa.total_allocated_bytes()
    held = [pa.total_allocated_bytes() - before for _ in source.read(range(source.num_rows))]
    assert max(held) < 4 * BATCH_BYTES


@pytest.mark.parametrize("small_rows", [0, 300], ids=["even", "after small rows"])
def test_a_nested_column_over_2_gb_is_read(tmp_path, small_rows):
    # Dictionary-encoded, the file is tiny and its footer gives no hint of the size.
    indices = pa.array([0] * small_rows + [1] * 2100, pa.int32())
    content = pa.DictionaryArray.from_arrays(indices, pa.array([b"", b"x" * (1 << 20)]))
    images = pa.StructArray.from_arrays([content], ["bytes"])
    source = opened(write(tmp_path / "a.parquet", parquet({"image": images}, store_schema=False)))
    sizes = []
    for batch in source.read(range(source.num_rows)):
        assert not batch.errors
        sizes.append(batch.table.nbytes)
    assert sum(sizes) > 2100 << 20
    assert max(sizes) <= BATCH_BYTES


def test_a_batch_that_overflows_is_read_again_in_smaller_ones(tmp_path, monkeypatch):
    iter_batches = pq.ParquetFile.iter_batches

    def overflowing(*args, **kwargs):
        for batch in iter_batches(*args, **kwargs):
            if batch.num_rows > 100:
                raise pa.ArrowInvalid("offset overflow while concatenating arrays")
            yield batch

    monkeypatch.setattr(pq.ParquetFile, "iter_batches", overflowing)
    source = opened(write(tmp_path / "a.parquet", parquet({"n": range(500)})))
    assert [row["n"] for row in rows_of(source)] == list(range(500))


def test_a_corrupt_row_group_is_bad_rows_and_its_neighbours_are_read(tmp_path):
    path = write(tmp_path / "a.parquet", parquet({"n": range(9)}, row_group_size=3, use_dictionary=False))
    offset = pq.read_metadata(path).row_group(1).column(0).data_page_offset
    content = path.read_bytes()
    source = opened(write(path, content[:offset] + b"\xff" * 16 + content[offset + 16 :]))
    assert [row["n"] for row in rows_of(source)] == [0, 1, 2, None, None, None, 6, 7, 8]
    assert list(errors_of(source)) == [3, 4, 5]
    assert "row group 1 is corrupt" in errors_of(source)[3]


def test_a_file_with_no_footer_is_named(tmp_path):
    with pytest.raises(JobError, match=r"source\.path: cannot read a\.parquet"):
        opened(write(tmp_path / "a.parquet", parquet({"n": [1]})[:-5]))


def test_only_the_wanted_row_groups_and_columns_are_fetched(tmp_path, monkeypatch):
    blobs = [random.Random(n).randbytes(100_000) for n in range(40)]
    source = opened(write(tmp_path / "a.parquet", parquet({"a": blobs, "b": blobs}, row_group_size=2)))
    sizes, read = [], storage._RetryingFile._read_exactly
    monkeypatch.setattr(storage._RetryingFile, "_read_exactly", lambda f, n: sizes.append(n) or read(f, n))
    assert rows_of(source, range(20, 22), ["b"]) == [{"b": blob} for blob in blobs[20:22]]
    assert sum(sizes) < 390_000


def test_rows_are_counted_by_row_group_where_the_footers_total_is_0(tmp_path):
    content = parquet({"n": list(range(6))})
    total = b"\x16\x0c\x19\x1c"  # in Thrift: num_rows is 6, and a list of one row group follows
    assert content.count(total) == 1
    path = write(tmp_path / "a.parquet", content.replace(total, b"\x16\x00\x19\x1c"))
    assert pq.read_metadata(path).num_rows == 0
    assert rows_of(opened(path)) == pq.read_table(path).to_pylist() == [{"n": n} for n in range(6)]

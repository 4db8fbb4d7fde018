import gzip
import json
import os
import random
import subprocess
import sys

import pyarrow as pa
import pytest

from omni_batch.errors import JobError, RunError
from omni_batch.sources import digests, reader
from omni_batch.sources.formats import arrow, webdataset
from omni_batch.sources.formats import json as json_format
from omni_batch.sources.formats.parquet import ParquetReader
from omni_batch.sources.schemas import features_of, with_features
from tests.sources.reading import jsonl, opened, parquet, rows_of, tar, write

SCHEMA = pa.schema({"__key__": pa.string(), "txt": pa.string()})


def ipc(rows, new):
    sink = pa.BufferOutputStream()
    with new(sink, SCHEMA) as writer:
        writer.write_table(pa.Table.from_pylist(rows, SCHEMA), max_chunksize=4)
    return sink.getvalue().to_pybytes()


WRITERS = {
    "parquet": lambda rows: parquet(pa.Table.from_pylist(rows, SCHEMA), row_group_size=11),
    "arrow": lambda rows: ipc(rows, pa.ipc.new_file),
    "arrows": lambda rows: ipc(rows, pa.ipc.new_stream),
    "jsonl": lambda rows: "\ufeff" + jsonl(rows).replace("\n", "\r\n\n"),
    "jsonl.gz": lambda rows: gzip.compress(jsonl(rows).encode()),
    "json": lambda rows: json.dumps(rows, indent=1),
    "csv": lambda rows: "__key__,txt\n" + "".join(f'{row["__key__"]},"{row["txt"]}"\n' for row in rows),
    "tar": lambda rows: tar((f"{row['__key__']}.txt", row["txt"].encode()) for row in rows),
    "tar.gz": lambda rows: gzip.compress(WRITERS["tar"](rows)),
}


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("suffix", WRITERS)
def test_any_range_gives_exactly_its_rows(tmp_path, monkeypatch, suffix, seed):
    monkeypatch.setattr(reader, "BATCH_ROWS", 7)
    for module in (arrow, json_format, webdataset):
        monkeypatch.setattr(module, "MARK_BYTES", 200)
    rng = random.Random(seed)
    rows, places = [], []
    for number, count in enumerate(rng.sample([0, 0, 1, 13, 40], 5)):
        part = [{"__key__": f"{number}-{n}", "txt": "é,\n" * rng.randint(1, 9)} for n in range(count)]
        write(tmp_path / f"{number}.{suffix}", WRITERS[suffix](part))
        rows += part
        places += [(f"{number}.{suffix}", n) for n in range(count)]
    limit = rng.randint(1, len(rows)) if seed else None
    source = opened(tmp_path, json.loads(json.dumps(opened(tmp_path, limit=limit).snapshot())), limit=limit)

    assert source.num_rows == len(rows[:limit]) == sum(file.num_rows for file in source.files)
    for _ in range(15):
        start, stop = sorted(rng.choices(range(source.num_rows + 1), k=2))
        columns = rng.choice([[], ["txt"], ["txt", "__key__"]])
        batches = list(source.read(range(start, stop), columns))
        found = [(b.first_index + n, (b.file, b.first_row + n)) for b in batches for n in range(len(b.table))]
        assert found == list(enumerate(places))[start:stop]
        assert all(
            0 < len(b.table) <= 7 and b.table.column_names == columns and not b.errors for b in batches
        )
        if columns:
            expected = [{name: row[name] for name in columns} for row in rows[start:stop]]
            assert rows_of(source, range(start, stop), columns) == expected


@pytest.mark.parametrize("suffix", ["parquet", "arrow", "arrows", "csv"])
def test_zero_rows_keep_their_schema(tmp_path, suffix):
    source = opened(write(tmp_path / f"a.{suffix}", WRITERS[suffix]([])))
    assert (source.num_rows, source.schema, rows_of(source)) == (0, SCHEMA, [])


def test_a_resume_scans_only_the_files_that_changed(tmp_path, monkeypatch):
    for name in "abc":
        write(tmp_path / f"{name}.parquet", parquet({"n": [1]}))
    before = opened(tmp_path)
    write(tmp_path / "b.parquet", parquet({"n": [2, 3]}))
    scanned, scan = [], ParquetReader.scan
    monkeypatch.setattr(ParquetReader, "scan", lambda self, n: scanned.append(self.name) or scan(self, n))

    after = opened(tmp_path, before.snapshot())
    assert scanned == ["b.parquet"]
    assert [old == new for old, new in zip(before.files, after.files, strict=True)] == [True, False, True]
    assert [row["n"] for row in rows_of(after)] == [1, 2, 3, 1]


def test_a_limit_stops_the_scan_and_a_larger_one_takes_it_up(tmp_path):
    write(tmp_path / "a.jsonl", jsonl({"n": n} for n in range(3000)))
    write(tmp_path / "b.jsonl", b"\xff not JSON")
    trial = opened(tmp_path, limit=2)
    assert rows_of(trial) == [{"n": 0}, {"n": 1}]
    assert trial.snapshot()["files"][0]["num_rows"] < 3000
    assert opened(tmp_path, trial.snapshot(), limit=2500).num_rows == 2500
    assert opened(tmp_path, limit=0).schema == trial.schema


@pytest.mark.parametrize("suffix", WRITERS)
def test_a_file_edited_in_mid_job_gives_no_more_rows(tmp_path, monkeypatch, suffix):
    monkeypatch.setattr(reader, "BATCH_ROWS", 4)
    old, new = ([{"__key__": str(n), "txt": text} for n in range(30)] for text in ("old", "new"))
    path = write(tmp_path / f"a.{suffix}", WRITERS[suffix](old))
    batches = opened(path).read(range(30))
    assert next(batches).table.to_pylist() == old[:4]
    os.utime(path, (1, 1))
    assert next(batches).table.to_pylist() == old[4:8]
    with path.open("r+b") as file:  # in place, and for most formats to the same size
        file.write(write(tmp_path / "new", WRITERS[suffix](new)).read_bytes())
    with pytest.raises(RunError, match="changed after the job was planned"):
        next(batches)


@pytest.mark.parametrize(
    ("now", "message"),
    [
        ('{"n":1}        \n', "now has only 1"),
        ("{}\n{}\n{}       \n", "now has more"),
        ("{}\n", "changed after"),
    ],
)
def test_an_edit_that_keeps_the_files_time_is_noticed_by_its_size_or_rows(tmp_path, now, message):
    path = write(tmp_path / "a.jsonl", '{"n":1}\n{"n":2}\n')
    os.utime(path, (1, 1))
    source = opened(path)
    os.utime(write(path, now), (1, 1))
    with pytest.raises(RunError, match=message):
        rows_of(source)


def test_past_the_budget_only_text_files_are_hashed(tmp_path, monkeypatch):
    monkeypatch.setattr(digests, "MAX_BYTES", 0)
    for suffix, is_hashed in (("jsonl", True), ("parquet", False)):
        path = write(tmp_path / f"a.{suffix}", WRITERS[suffix]([{"__key__": "1", "txt": "a"}]))
        before = opened(path)
        os.utime(path, (1, 1))
        assert (opened(path, before.snapshot()).files == before.files) == is_hashed


def test_files_share_one_schema(tmp_path):
    write(tmp_path / "a.parquet", parquet({"text": [None], "n": pa.array([1], pa.int8()), "s": [{"x": 1}]}))
    write(tmp_path / "b.parquet", parquet({"late": [True], "text": ["b"], "n": [2**40], "s": [{"y": "y"}]}))
    write(tmp_path / "c.parquet", parquet({"text": pa.array(["c"]).dictionary_encode()}))
    assert rows_of(opened(tmp_path)) == [
        {"text": None, "n": 1, "s": {"x": 1, "y": None}, "late": None},
        {"text": "b", "n": 2**40, "s": {"x": None, "y": "y"}, "late": True},
        {"text": "c", "n": None, "s": None, "late": None},
    ]


def test_conflicting_declared_types_name_both_files(tmp_path):
    write(tmp_path / "a.parquet", parquet({"id": [1]}))
    write(tmp_path / "b.parquet", parquet({"id": ["x"]}))
    with pytest.raises(JobError, match=r"'id' is int64 in a\.parquet but string in b\.parquet"):
        opened(tmp_path)


def test_features_follow_their_columns_and_must_agree(tmp_path):
    def labelled(names):
        schema = pa.schema({"label": pa.int64(), "n": pa.int64()})
        features = {"label": {"_type": "ClassLabel", "names": names}}
        return parquet(pa.table({"label": [0], "n": [0]}, with_features(schema, features)))

    source = opened(write(tmp_path / "a.parquet", labelled(["cat", "dog"])))
    assert features_of(next(source.read(range(1), ["label"])).table.schema)["label"]["names"] == [
        "cat",
        "dog",
    ]
    assert features_of(next(source.read(range(1), ["n"])).table.schema) == {}
    write(tmp_path / "b.parquet", labelled(["dog", "cat"]))
    with pytest.raises(JobError, match="other class names"):
        opened(tmp_path)


def test_reading_files_imports_no_heavy_library(tmp_path):
    path = write(tmp_path / "a.parquet", parquet({"n": [1]}))
    script = (
        f"import sys; from tests.sources.reading import *; rows_of(opened({str(path)!r}));"
        "print(sorted({'torch', 'vllm', 'datasets', 'huggingface_hub'} & sys.modules.keys()))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "[]"

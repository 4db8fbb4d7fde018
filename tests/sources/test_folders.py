"""Folder layouts, against what `datasets` and pyarrow make of them."""

import io
import os
import shutil

import datasets
import pyarrow as pa
import pyarrow.dataset as ds
import pytest
from PIL import Image

from omni_batch.sources.schemas import features_of
from tests.sources.reading import errors_of, jsonl, opened, parquet, rows_of, tar, write

LAYOUTS = {
    "flat": (["a.png", "b.png"], {}),
    "classes": (["dogs/b.png", "cats/a.png", "cats/c.png"], {}),
    "uneven depths": (["cats/a.png", "b.png"], {}),
    "file_name": (["a.png", "x/b.png"], {"": [{"file_name": n, "q": n} for n in ("x/b.png", "a.png")]}),
    "file_names": (["a.png", "b.png"], {"": [{"file_names": ["b.png", "a.png"]}, {"file_names": ["a.png"]}]}),
    "pairs": (["a.png", "b.png"], {"": [{"before_file_name": "a.png", "after_file_name": "b.png"}]}),
    "named lists": (["a.png", "b.png"], {"": [{"frames_file_names": ["a.png", "b.png"], "n": 1}]}),
    "backslashes": (["x/a.png"], {"": [{"file_name": "x\\a.png"}]}),
    "one in each folder": (["x/a.png", "y/a.png"], {f: [{"file_name": "a.png", "q": f}] for f in "xy"}),
}


def png():
    encoded = io.BytesIO()
    Image.new("L", (1, 1)).save(encoded, "PNG")
    return encoded.getvalue()


def with_paths(value, root):
    if isinstance(value, list):
        return [with_paths(item, root) for item in value]
    return os.path.join(root, value["path"]) if isinstance(value, dict) else value


@pytest.mark.parametrize("layout", LAYOUTS)
def test_an_image_folder_has_the_columns_that_datasets_gives_it(tmp_path, monkeypatch, layout):
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    root, (images, metadata) = tmp_path / "d", LAYOUTS[layout]
    for name in images:
        write(root / name, png())
    for folder, rows in metadata.items():
        write(root / folder / "metadata.jsonl", jsonl(rows))
    theirs = datasets.load_dataset("imagefolder", data_dir=str(root), cache_dir=str(tmp_path / "cache"))[
        "train"
    ]
    ours = opened(root)

    def plain(rows):
        return sorted(
            ({name: with_paths(value, root) for name, value in row.items()} for row in rows), key=str
        )

    assert plain(rows_of(ours, columns=theirs.column_names)) == plain(theirs.data.to_pylist())
    assert all("file_name" in name for name in set(ours.schema.names) - set(theirs.column_names))
    features = datasets.Features.from_arrow_schema(ours.schema)
    assert {name: features[name] for name in theirs.features} == dict(theirs.features)
    assert ours.skipped["count"] == 0


@pytest.mark.parametrize("suffix", ["parquet", "jsonl"])
def test_folder_names_are_columns_as_in_pyarrow(tmp_path, suffix):
    folders = [
        "lang=en/month=01",
        "lang=pt%2FBR/month=12",
        "lang=__HIVE_DEFAULT_PARTITION__/month=-3",
        "lang=7",
    ]
    for number, folder in enumerate(folders):
        content = parquet({"n": [number] * 2}) if suffix == "parquet" else jsonl([{"n": number}] * 2)
        write(tmp_path / folder / f"part=0.{suffix}", content)
    theirs = ds.dataset(tmp_path, format=suffix.removesuffix("l"), partitioning="hive").to_table()
    ours = opened(tmp_path)
    assert (ours.schema, rows_of(ours)) == (theirs.schema, theirs.to_pylist())
    assert rows_of(ours, range(1, 4), ["lang"]) == theirs.select(["lang"]).to_pylist()[1:4]
    assert opened(tmp_path, limit=1).schema.field("lang").type == pa.string()


def test_a_files_own_column_goes_before_its_folders_name(tmp_path):
    write(tmp_path / "lang=de/a.parquet", parquet({"n": [1]}))
    write(tmp_path / "lang=en/a.parquet", parquet({"n": [2], "lang": ["English"]}))
    assert [row["lang"] for row in rows_of(opened(tmp_path))] == ["de", "English"]


@pytest.mark.parametrize(
    ("name", "content"), [("a.parquet", parquet({"n": [1]})), ("a.png", "x")], ids=["table", "media"]
)
def test_a_job_begun_without_columns_from_folder_names_stays_so(tmp_path, monkeypatch, name, content):
    for folder in ("lang=de", "lang=en"):
        write(tmp_path / folder / name, content)
    begun = opened(tmp_path, {"format": None}).snapshot()
    del begun["folder_columns"]
    for file in begun["files"]:
        del file["skipped"], file["digest"]
    resumed = opened(tmp_path, begun)
    assert {"lang", "label"}.isdisjoint(resumed.schema.names) and len(rows_of(resumed)) == 2
    assert opened(tmp_path, resumed.snapshot()).schema == resumed.schema
    fresh = opened(tmp_path)
    assert resumed.files[0].fingerprint == begun["files"][0]["fingerprint"] != fresh.files[0].fingerprint
    assert len(opened(tmp_path, fresh.snapshot()).schema) == len(resumed.schema) + 1


@pytest.mark.parametrize(
    ("files", "skipped"),
    [
        ({"a.png": "x", "b.pdf": "x", "sub/c.pdf": "x"}, ["b.pdf", "sub/c.pdf"]),
        ({"a.png": "x", ".b.png": "x", "_old/c.png": "x", "_old/d.png": "x"}, [".b.png", "_old/"]),
        ({"a.png": "x", "README.md": "x", ".DS_Store": "x", "._a.png": "x", ".git/HEAD": "x"}, []),
        ({"a.png": "x", "b.png": "x", "metadata.csv": "file_name\n./a.png\n"}, ["b.png"]),
        ({"a.parquet": parquet({"n": [1]}), "b.json": "{}", "_SUCCESS": "", "c.jpg": "x"}, ["b.json"]),
        ({"a.jsonl": "{}", "b.jsonl": ""}, ["b.jsonl"]),
        ({"a.md": "x", "b.txt": ""}, ["b.txt"]),
        ({"a.pdf": "x", "b.pdf": ""}, ["b.pdf"]),
        ({"a.tar": tar([("1.txt", b"x"), ("notes", b"x")])}, ["a.tar/notes"]),
        ({"a.csv": 'q\nx\n""\n\n'}, ["a.csv, line 3 (empty)"]),
    ],
)
def test_what_gives_no_row_is_counted_also_on_resuming(tmp_path, files, skipped):
    for name, content in files.items():
        write(tmp_path / name, content)
    source = opened(tmp_path)
    assert source.num_rows == 1
    assert source.skipped == opened(tmp_path, source.snapshot()).skipped
    assert source.skipped == {"count": len(skipped), "examples": skipped}


def test_names_that_are_not_utf8(tmp_path):
    name = os.fsdecode(b"caf\xe9")
    write(tmp_path / f"rows/{name}.jsonl", jsonl([{"n": 1}]))
    write(tmp_path / f"rows/{name}.pdf", "x")
    source = opened(tmp_path / "rows")
    assert (source.files[0].name, rows_of(source)) == ("caf\\xe9.jsonl", [{"n": 1}])
    assert source.skipped["examples"] == ["caf\\xe9.pdf"]
    for stem in ("a", name):
        write(tmp_path / f"media/{stem}.png", "x")
    assert errors_of(opened(tmp_path / "media")) == {1: "the file's name is not UTF-8; rename the file"}


def test_a_copied_media_folder_is_the_same_source_until_a_file_is_edited(tmp_path):
    for name in ("cats/a.png", "dogs/b.png"):
        os.utime(write(tmp_path / "d" / name, "x"), (1, 1))
    source = opened(tmp_path / "d")
    shutil.copytree(tmp_path / "d", tmp_path / "copy", copy_function=shutil.copy)
    copy = opened(tmp_path / "copy", source.snapshot())
    assert copy.files == source.files and features_of(copy.schema)["label"]["names"] == ["cats", "dogs"]
    write(tmp_path / "copy/cats/a.png", "y")
    assert opened(tmp_path / "copy", source.snapshot()).files != source.files

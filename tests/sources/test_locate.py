import json

import pytest

from omni_batch.errors import JobError
from omni_batch.sources.schemas import features_of
from tests.sources.reading import jsonl, opened, parquet, rows_of, write

ONE_ROW = parquet({"n": [1]})


def names(source):
    return [file.name for file in source.files]


def test_names_start_from_the_sources_folder(tmp_path, monkeypatch):
    for name in (
        "d/b/2.parquet",
        "d/a/1.parquet",
        "d/a/.0.parquet",
        "d/_temporary/0.parquet",
        "e/[3].parquet",
    ):
        write(tmp_path / name, ONE_ROW)
    write(tmp_path / "d/stats.json", "{}")
    monkeypatch.chdir(tmp_path)
    for path in ("d", tmp_path / "d", f"file://{tmp_path}/d/", "d/*/*.parquet", "d/*"):
        source = opened(path)
        assert names(source) == ["a/1.parquet", "b/2.parquet"]
        assert (source.media_root, source.is_remote) == (str(tmp_path / "d"), False)
    assert names(opened(["e/[3].parquet", "d/a"])) == ["e/[3].parquet", "d/a/1.parquet"]
    assert opened("d", media_root="e").media_root == str(tmp_path / "e")


def test_links_are_followed_and_fingerprinted_by_their_targets(tmp_path):
    target = write(tmp_path / "store/a.parquet", ONE_ROW)
    (tmp_path / "d").mkdir()
    (tmp_path / "d/file.parquet").symlink_to(target)
    (tmp_path / "d/folder").symlink_to(target.parent)
    (tmp_path / "d/loop").symlink_to(tmp_path / "d")
    source = opened(tmp_path / "d")
    assert names(source) == ["file.parquet", "folder/a.parquet"]
    assert {file.fingerprint for file in source.files} == {opened(target).files[0].fingerprint}


@pytest.mark.parametrize(
    ("path", "keys", "message"),
    [
        ("d/missing", {}, "source.path: .*missing does not exist"),
        ("d/*.arrow", {}, "source.path: nothing matches"),
        ("d/**.csv", {}, "must stand alone"),
        ("d", {}, r"source.format: found csv \(a.csv\) and parquet"),
        ("d/rows.dat", {}, "source.format: the name rows.dat tells no format"),
        ("d", {"format": "parqet"}, "Did you mean 'parquet'"),
        ("d/a.csv", {"split": "test"}, "source.split"),
        ("d/a.csv", {"revision": "main"}, "source.revision"),
        ("d/a.csv", {"media_root": "nowhere"}, "source.media_root"),
        (["d/a.csv", "d/*.csv"], {}, "listed twice"),
        ("nonsense://a/b.csv", {}, "source.path: cannot open"),
    ],
)
def test_a_wrong_job_names_its_key(tmp_path, monkeypatch, path, keys, message):
    for name in ("a.csv", "a.parquet", "rows.dat"):
        write(tmp_path / "d" / name, "n\n1\n")
    monkeypatch.chdir(tmp_path)
    with pytest.raises(JobError, match=message):
        opened(path, **keys)


def test_the_format_can_be_given(tmp_path):
    write(tmp_path / "part-00000", jsonl([{"n": 1}]))
    assert rows_of(opened(tmp_path, format="jsonl")) == [{"n": 1}]


def test_an_earlier_output_is_a_source_once_it_is_complete(tmp_path):
    write(tmp_path / "data/part-0.parquet", ONE_ROW)
    write(tmp_path / ".omni_batch/journal/0.parquet", ONE_ROW)
    write(tmp_path / "responses.jsonl", "{}")
    write(tmp_path / "summary.json", json.dumps({"status": "running"}))
    with pytest.raises(JobError, match="not complete"):
        opened(tmp_path)
    write(tmp_path / "summary.json", json.dumps({"status": "complete"}))
    assert names(opened(tmp_path)) == ["data/part-0.parquet"]


def test_a_folder_of_media_has_a_row_for_each_file(tmp_path):
    for name in ("cats/_DSC1.JPG", "cats/_DSC1.json", "cats/.hidden.jpg", "a.wav", "notes.txt"):
        write(tmp_path / "d" / name, "x")
    source = opened(tmp_path / "d")
    assert rows_of(source) == [
        {"image": None, "audio": {"bytes": None, "path": "a.wav"}, "file_name": "a.wav"},
        {"image": {"bytes": None, "path": "cats/_DSC1.JPG"}, "audio": None, "file_name": "cats/_DSC1.JPG"},
    ]
    assert features_of(source.schema) == {"image": {"_type": "Image"}, "audio": {"_type": "Audio"}}
    assert rows_of(opened(tmp_path / "d", media_root=str(tmp_path)))[0]["audio"]["path"] == "d/a.wav"
    write(tmp_path / "d/a.wav", "changed")
    assert opened(tmp_path / "d").files[0].fingerprint != source.files[0].fingerprint


def test_a_metadata_file_gives_a_media_folder_its_rows(tmp_path):
    write(tmp_path / "test/a.png", "x")
    write(tmp_path / "test/metadata.csv", "file_name,question\na.png,What?\na.png,Where?\n")
    assert rows_of(opened(tmp_path), columns=["image", "question"]) == [
        {"image": {"bytes": None, "path": "test/a.png"}, "question": question}
        for question in ("What?", "Where?")
    ]
    write(tmp_path / "other/b.png", "x")
    with pytest.raises(JobError, match=r"no metadata file covers other/b\.png"):
        opened(tmp_path)


def test_media_beside_a_table_are_not_rows(tmp_path):
    write(tmp_path / "images/a.jpg", "x")
    write(tmp_path / "llava.json", json.dumps([{"image": "images/a.jpg"}]))
    assert rows_of(opened(tmp_path)) == [{"image": "images/a.jpg"}]


@pytest.mark.parametrize(
    "files",
    [
        {".omni_batch/plan.json": "{}", "summary.json": "{"},
        {"state.json": '{"_data_files": [3]}'},
        {"dataset_dict.json": '{"splits": 3}'},
        {"README.md": "---\ndataset_info: [3]\n---\n"},
    ],
)
def test_a_damaged_description_of_a_dataset_is_a_wrong_job(tmp_path, files):
    for name, content in {"a.parquet": ONE_ROW, **files}.items():
        write(tmp_path / name, content)
    with pytest.raises(JobError, match=r"source\.path: cannot read"):
        opened(tmp_path)

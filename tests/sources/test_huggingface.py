import os
import subprocess
import sys

import datasets
import huggingface_hub
import pyarrow as pa
import pytest
from huggingface_hub import constants

from omni_batch.errors import JobError
from omni_batch.sources.cells import MEDIA
from tests.sources.reading import jsonl, opened, parquet, rows_of, write

CARD = """---
configs:
- config_name: en
  data_files:
  - {split: train_sft, path: en/train_sft-*}
  - {split: test_sft, path: en/test_sft-*}
- config_name: fr
  data_dir: fr
dataset_info:
- config_name: en
  features:
  - {name: n, dtype: int64}
  - {name: image, dtype: image}
---
"""
BROKEN_IMAGE = {"bytes": b"not an image", "path": None}


def part(*numbers):
    return parquet({"n": numbers, "image": pa.array([BROKEN_IMAGE] * len(numbers), MEDIA)})


FILES = {
    "README.md": CARD,
    "en/train_sft-1.parquet": part(3),
    "en/train_sft-0.parquet": part(1, 2),
    "en/test_sft-0.parquet": part(4),
    "fr/train.jsonl": jsonl([{"n": 5}]),
    "fr/test.jsonl": jsonl([{"n": 6}]),
}


def numbers(source):
    return [row["n"] for row in rows_of(source)]


@pytest.fixture
def hub(server, monkeypatch):
    """All that the libraries derive from HF_ENDPOINT when they are imported, pointed at the server."""
    template = server.url + "/{repo_id}/resolve/{revision}/{filename}"
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    monkeypatch.setattr(constants, "ENDPOINT", server.url)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(datasets.config, "HF_ENDPOINT", server.url)
    assert huggingface_hub.hf_hub_url("a/b", "c").startswith(server.url)
    huggingface_hub.HfFileSystem.clear_instance_cache()
    yield server
    huggingface_hub.HfFileSystem.clear_instance_cache()


@pytest.fixture(params=["hub", "folder"])
def publish(request, tmp_path, hub):
    def publish(files):
        if request.param == "hub":
            hub.commit(files)
            return "acme/chat"
        for name, content in files.items():
            write(tmp_path / name, content)
        return tmp_path

    return publish


def test_a_subset_and_split_are_read_undecoded_with_the_cards_features(publish):
    path = publish(FILES)
    source = opened(path, subset="en", split="train_sft")
    assert [file.name for file in source.files] == ["en/train_sft-0.parquet", "en/train_sft-1.parquet"]
    assert rows_of(source) == [{"n": n, "image": BROKEN_IMAGE} for n in (1, 2, 3)]
    assert datasets.Features.from_arrow_schema(source.schema)["image"] == datasets.Image()
    assert numbers(opened(path, subset="fr")) == [5]


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({}, "source.subset: choose one of en, fr"),
        ({"subset": "en"}, "source.split: choose one of train_sft, test_sft"),
        ({"subset": "en", "split": "test"}, "source.split: .* Did you mean 'test_sft'"),
    ],
)
def test_an_open_choice_lists_what_there_is(publish, keys, message):
    with pytest.raises(JobError, match=message):
        opened(publish(FILES), **keys)


def test_without_a_card_splits_come_from_the_names(publish):
    path = publish({"train/a.png": "x", "test/b.png": "x"})
    assert rows_of(opened(path, split="test"), columns=["file_name"]) == [{"file_name": "test/b.png"}]


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("data_files: ../*.csv", "outside the dataset"),
        ("skiprows: 1", "skiprows"),
        ("data_files: b.csv", "missing"),
    ],
)
def test_a_card_that_cannot_be_followed_is_refused(publish, option, message):
    card = f"---\nconfigs:\n- config_name: default\n  {option}\n---\n"
    with pytest.raises(JobError, match=message):
        opened(publish({"README.md": card, "a.csv": "n\n1\n"}))


def test_a_resumed_job_keeps_its_commit(hub):
    first = hub.commit({"train.parquet": part(1)})
    source = opened("acme/chat")
    assert (source.revision, source.is_remote) == (first, True)
    assert source.media_root == f"hf://datasets/acme/chat@{first}"
    hub.commit({"train.parquet": part(2)})
    hub.commit({"train.parquet": part(3)}, "next")
    assert numbers(opened("acme/chat", source.snapshot())) == [1]
    assert numbers(opened("acme/chat")) == [2]
    assert numbers(opened("acme/chat", source.snapshot(), revision="next")) == [3]


def test_what_the_hub_lacks_names_its_key(hub):
    hub.commit({"README.md": "Built by a script.", "chat.py": ""})
    with pytest.raises(JobError, match=r"source\.path: acme/other is neither"):
        opened("acme/other")
    with pytest.raises(JobError, match=r"source\.revision"):
        opened("acme/chat", revision="v9")
    with pytest.raises(JobError, match=r"source\.path"):
        opened("acme/chat")


def test_the_hub_is_read_from_its_own_files_with_no_cache_and_no_torch(server, tmp_path):
    commit = server.commit(FILES)
    script = (
        "import sys; from tests.sources.reading import *;"
        "print(rows_of(opened('acme/chat', subset='fr')), 'torch' in sys.modules)"
    )
    environment = {key: value for key, value in os.environ.items() if not key.startswith("HF_")}
    environment |= {"HF_ENDPOINT": server.url, "HF_HOME": str(tmp_path), "HF_HUB_DISABLE_TELEMETRY": "1"}
    output = subprocess.check_output([sys.executable, "-c", script], env=environment, text=True)
    assert output.strip() == "[{'n': 5}] False"
    assert list(tmp_path.iterdir()) == []
    assert [path for path in server.requests if commit not in path] == ["/api/datasets/acme/chat"]


def test_save_to_disk(tmp_path):
    features = datasets.Features(
        n=datasets.ClassLabel(names=list("abcd")), v=datasets.Array2D((1, 2), "int32")
    )
    dataset = datasets.Dataset.from_dict({"n": [0, 1, 2, 3], "v": [[[1, 2]]] * 4}, features)
    dataset.save_to_disk(tmp_path / "one", num_shards=2)
    write(tmp_path / "one/cache-123.arrow", "left by map()")
    datasets.DatasetDict(a=dataset.select([3]), b=dataset.select([2, 0])).save_to_disk(tmp_path / "both")

    source = opened(tmp_path / "one")
    assert rows_of(source) == dataset.to_list()
    assert datasets.Features.from_arrow_schema(source.schema) == features
    assert numbers(opened(tmp_path / "both", split="b")) == [2, 0]
    with pytest.raises(JobError, match="choose one of a, b"):
        opened(tmp_path / "both")

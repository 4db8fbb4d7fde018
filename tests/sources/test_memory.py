import base64
import io
import json
import os
import pickle

import datasets
import numpy as np
import pyarrow as pa
import pytest
import torch
from PIL import Image

from omni_batch.errors import JobError
from omni_batch.sources.schemas import features_of
from tests.sources.reading import opened, rows_of


def noise(mode):
    return Image.frombytes(mode, (3, 2), bytes(range(24)))


def test_a_table_is_read_in_pieces_that_stand_alone():
    table = pa.table({"n": range(100_000)})
    source = opened(data=table)
    [batch] = source.read(range(50_000, 50_000 + 8192))
    assert batch.table == table.slice(50_000, 8192)
    assert len(pickle.dumps(batch)) < table.nbytes / 10
    assert sum(len(batch.table) for batch in source.read(range(9, 20_009), [])) == 20_000
    assert (source.media_root, source.is_remote) == (os.getcwd(), False)


@pytest.mark.parametrize(
    "make",
    [
        lambda text: [{"text": text}],
        lambda text: pa.table({"text": ["x", text]}).slice(1),
        lambda text: pa.table({"text": pa.array([text]).dictionary_encode()}),
        lambda text: datasets.Dataset.from_dict({"text": [text]}),
    ],
)
def test_the_fingerprint_follows_the_content(make):
    first, again, other = make("a"), pickle.loads(pickle.dumps(make("a"))), make("b")
    assert opened(data=first).files == opened(data=again).files != opened(data=other).files


def test_a_dataset_keeps_its_selection_and_features_and_stays_undecoded():
    cells = [{"bytes": b"broken %d" % n, "path": None} for n in range(3)]
    dataset = datasets.Dataset.from_dict({"image": cells}).cast_column("image", datasets.Image())
    source = opened(data=datasets.DatasetDict(test=dataset.select([2, 0])))
    assert rows_of(source) == [{"image": cells[2]}, {"image": cells[0]}]
    assert datasets.Features.from_arrow_schema(source.schema) == dataset.features


@pytest.mark.parametrize("mode", ["1", "L", "RGB", "RGBA", "CMYK", "I;16", "F"])
def test_images_keep_their_pixels(mode):
    source = opened(data=[{"image": noise(mode)}, {"image": "a.jpg"}, {}])
    cell, path, missing = (row["image"] for row in rows_of(source))
    image = Image.open(io.BytesIO(cell["bytes"]))
    assert (image.mode, image.tobytes()) == (mode, noise(mode).tobytes())
    assert (path, missing) == ({"bytes": None, "path": "a.jpg"}, None)
    assert features_of(source.schema) == {"image": {"_type": "Image"}}


def test_an_image_keeps_its_orientation_and_lists_their_feature():
    image = noise("RGB")
    image.getexif()[0x0112] = 6
    source = opened(data=[{"images": [image, image]}, {"images": image}, {"images": []}])
    rows = rows_of(source)
    assert [len(row["images"]) for row in rows] == [2, 1, 0]
    assert Image.open(io.BytesIO(rows[1]["images"][0]["bytes"])).getexif()[0x0112] == 6
    assert datasets.Features.from_arrow_schema(source.schema)["images"] == datasets.List(datasets.Image())


def test_arrays_and_tensors_keep_shape_and_type():
    embeds = torch.arange(6, dtype=torch.bfloat16, requires_grad=True).reshape(2, 3).T
    data = [{"e": embeds, "ids": np.array([1, 2]), "x": np.float32(0.5)}, {"e": np.ones((1, 2), ">f4")}]
    first, second = rows_of(opened(data=data))
    assert (first["e"]["shape"], first["e"]["dtype"], first["ids"], first["x"]) == (
        [3, 2],
        "bfloat16",
        [1, 2],
        0.5,
    )
    assert torch.frombuffer(bytearray(first["e"]["data"]), dtype=torch.bfloat16).tolist() == [
        0,
        3,
        1,
        4,
        2,
        5,
    ]
    assert np.frombuffer(second["e"]["data"], second["e"]["dtype"]).tolist() == [1, 1]


def test_requests_with_and_without_media_share_a_column():
    media = {"image": noise("RGB"), "audio": (np.array([0.25], np.float32), 16000)}
    data = [{"request": {"prompt": "a"}}, {"request": {"prompt": "b", "multi_modal_data": media}}]
    plain, full = (json.loads(row["request"]) for row in rows_of(opened(data=data)))
    assert plain == {"prompt": "a"}
    header, _, encoded = full["multi_modal_data"]["image"].partition(",")
    assert header == "data:image/png;base64"
    assert Image.open(io.BytesIO(base64.b64decode(encoded))).tobytes() == noise("RGB").tobytes()
    samples = base64.b64encode(np.float32(0.25).tobytes()).decode()
    assert full["multi_modal_data"]["audio"] == [
        {"__tensor__": samples, "shape": [1], "dtype": "float32"},
        16000,
    ]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (["a"], "item 0 is not a dict"),
        ([{"a": object()}], "type object"),
        (iter([{}]), "found list_iterator"),
    ],
)
def test_other_data_is_refused(data, message):
    with pytest.raises(JobError, match=message):
        opened(data=data)

import base64
import json
import tracemalloc

import numpy as np
import pyarrow as pa
import pytest

from omni_batch.arrow.tensors import from_numpy, to_numpy
from omni_batch.config.schema import PromptConfig
from omni_batch.prompts import heavy_columns
from omni_batch.records import Tensor

STATES = np.random.default_rng(0).normal(size=(3, 4, 5))


def lists(array, fixed_depth=0):
    """A column with one row for each slice of the array, the innermost axes as fixed-size lists."""
    column = pa.array(array.ravel())
    for depth, size in enumerate(reversed(array.shape[1:])):
        if depth < fixed_depth:
            column = pa.FixedSizeListArray.from_arrays(column, size)
        else:
            column = pa.ListArray.from_arrays(np.arange(0, len(column) + 1, size), column)
    return column


def array_2d(array):
    from datasets import Array2D

    return pa.ExtensionArray.from_storage(Array2D(array.shape[1:], array.dtype.name)(), lists(array))


COLUMNS = [
    lists,
    lambda array: lists(array, 1),
    lambda array: lists(array, 2),
    array_2d,
    pa.FixedShapeTensorArray.from_numpy_ndarray,
    lambda array: pa.FixedShapeTensorArray.from_numpy_ndarray(
        array.transpose(0, 2, 1).copy().transpose(0, 2, 1)
    ),
    lambda array: pa.array([{"data": row.ravel(), "shape": row.shape} for row in array]),
    lambda array: pa.array([{"data": r.tobytes(), "shape": r.shape, "dtype": r.dtype.name} for r in array]),
]


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize("make", COLUMNS)
def test_every_column_type_gives_the_same_tensors(build, make, dtype):
    states = STATES.astype(dtype)
    prompts = build({"e": make(states).slice(1)}, embeds="e", additional_information="e")
    for prompt, expected in zip(prompts, states[1:], strict=True):
        assert prompt.embeds == Tensor(expected.tobytes(), (4, 5), dtype)
        assert prompt.extras == {"additional_information": {"e": prompt.embeds}}


def test_bfloat16_keeps_its_bytes(build):
    data = bytes([0x80, 0x3F, 0x20, 0xC0])
    described = {"shape": [1, 2], "dtype": "bfloat16"}
    as_text = json.dumps({"__tensor__": base64.b64encode(data).decode(), **described})
    for column in ([{"data": data, **described}], pa.array([as_text], pa.json_())):
        (prompt,) = build({"e": column}, embeds="e")
        assert prompt.embeds == Tensor(data, (1, 2), "bfloat16")
        assert to_numpy(prompt.embeds).tolist() == [[1.0, -2.5]]


def test_numbers_do_not_become_python_objects(build):
    states = np.zeros((1, 256, 1024), np.float32)
    column = lists(states)
    build({"e": lists(STATES)}, embeds="e")  # lazy imports allocate too
    tracemalloc.start()
    build({"e": column}, embeds="e")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 3 * states.nbytes


@pytest.mark.parametrize(
    ("value", "cause"),
    [
        ([[1.0, float("nan")]], "NaN"),
        ([[1.0, None]], "null"),
        ([[1.0], None], "one length"),
        ([[1.0, 2.0], [3.0]], "one length"),
        ([1.0, 2.0], "found [2]"),
        (None, "expected embeddings"),
        ({"data": b"123", "shape": [1, 1], "dtype": "float32"}, "3 bytes, not 4"),
        ({"data": bytes(8), "shape": [1, 1], "dtype": "object"}, "dtype 'object'"),
    ],
)
def test_bad_embeddings_are_row_errors(build, value, cause):
    assert cause in build({"e": [value]}, embeds="e")[0].message


def test_additional_information_of_every_kind(build):
    columns = {"bias": [[0.5]], "tag": ["a"], "words": [["x"]], "meta": [{"k": 1, "v": [2]}], "none": [None]}
    (prompt,) = build(columns, text="p", additional_information=list(columns))
    bias, v = from_numpy(np.array([0.5])), from_numpy(np.array([2]))
    expected = {"bias": bias, "tag": "a", "words": ["x"], "meta": {"k": 1, "v": v}}
    assert prompt.extras == {"additional_information": expected}


def test_stored_encoder_outputs_give_one_item_each(build):
    generator = np.random.default_rng(0)
    rows = [
        [generator.normal(size=(generator.integers(1, 3), 5)).astype(np.float32) for _ in range(count)]
        for count in generator.integers(0, 4, 50)
    ]
    kind = pa.list_(pa.list_(pa.list_(pa.float32(), 5)))
    column = pa.array([[item.tolist() for item in row] for row in rows] + [None], kind)
    for prompt, row in zip(build({"e": column}, user="Q", image_embeds="e"), [*rows, []], strict=True):
        assert [item.content for item in prompt.media] == list(map(from_numpy, row))
        assert all(item.is_embedding and item.modality == "image" and item.digest for item in prompt.media)


def test_an_arrays_digest_covers_its_shape_dtype_and_rate(build):
    zeros = np.zeros(8, np.float32)
    clips = [(zeros, 8000), (zeros, 16000), (zeros.reshape(2, 4), 8000), (zeros.view(np.int32), 8000)]
    digests = []
    for array, rate in [*clips, clips[0]]:
        cells = pa.StructArray.from_arrays(
            [lists(array[None]), [rate], ["a.wav"]], ["array", "sampling_rate", "path"]
        )
        (item,) = build({"a": cells}, audio="a")[0].media
        assert (item.content, item.rate) == (from_numpy(array), rate)
        digests.append(item.digest)
    assert len(set(digests)) == 4 and digests[0] == digests[-1]


def test_a_column_that_is_now_a_path_and_now_a_list(build):
    cells = ['"a"', '["a", "b"]', '{"bytes": null, "path": "a"}', '"[\\"a\\"]"', "null", '""']
    prompts = build({"i": pa.array(cells, pa.json_())}, user="Q", images="i")
    assert ["".join(item.location for item in prompt.media) for prompt in prompts] == [
        "a",
        "ab",
        "a",
        "a",
        "",
        "",
    ]


def test_bulky_columns():
    cell = pa.struct({"bytes": pa.binary(), "path": pa.string()})
    heavy = {
        "unused_images": pa.list_(cell),
        "raw": pa.binary(),
        "samples": pa.struct({"array": pa.list_(pa.float32()), "sampling_rate": pa.int32()}),
        "tensor": pa.fixed_shape_tensor(pa.float32(), [2]),
        "states": pa.list_(pa.list_(pa.float32(), 64)),
        "bias": pa.list_(pa.float32()),
        "request": pa.struct({"prompt_embeds": pa.list_(pa.list_(pa.float32()))}),
    }
    small = {
        "urls": pa.list_(pa.string()),
        "hash": pa.binary(),
        "boxes": pa.list_(pa.list_(pa.float32(), 4)),
        "tag": pa.string(),
    }
    config = PromptConfig(request="request", images=["raw", "urls"], additional_information=["bias", "tag"])
    assert heavy_columns(pa.schema(heavy | small), config) == set(heavy)

import random
from itertools import groupby

import pyarrow as pa
import pytest

from omni_batch.config import Stage
from omni_batch.errors import RowError
from omni_batch.pipeline.order import blocks, request_digest
from omni_batch.records import Media, Prompt


def stage(**sampling):
    return Stage(model={"name": "any"}, prompt={"user": "any"}, sampling=sampling)


def asking(text, *images, **fields):
    parts = [*({"type": "image"} for _ in images), {"type": "text", "text": text}]
    media = tuple(Media("image", name.encode() * 1000, digest=name) for name in images)
    return Prompt(messages=[{"role": "user", "content": parts}], media=media, **fields)


def scheduled(prompts, stage, max_rows=10**6, max_bytes=1 << 30):
    """The input rows of each request, in the order that the requests go out."""
    inputs = [
        (pa.table({"row": range(start, min(start + 7, len(prompts)))}), prompts[start : start + 7])
        for start in range(0, len(prompts), 7)
    ]
    return [
        request.carried["row"].take(request.positions).to_pylist()
        for block in blocks(inputs, stage, b"", max_rows, max_bytes)
        for batch in block.batches()
        for request in batch
    ]


@pytest.mark.parametrize("seed", range(30))
def test_every_row_goes_out_once_and_only_with_its_twins(seed):
    rng = random.Random(seed)
    prompts = [
        RowError("read", "bad")
        if rng.random() < 0.1
        else asking(rng.choice("ab") * 300, *rng.sample("xyz", rng.randrange(3)), priority=rng.randrange(2))
        for _ in range(rng.randrange(1, 300))
    ]
    temperature = seed % 2

    requests = scheduled(prompts, stage(temperature=temperature), rng.randint(1, 400), rng.randint(1, 10**6))

    assert sorted(row for rows in requests for row in rows) == list(range(len(prompts)))
    for rows in (rows for rows in requests if len(rows) > 1):
        assert temperature == 0
        assert len({repr((prompts[row].messages, prompts[row].media)) for row in rows}) == 1


@pytest.mark.parametrize("shared", ["image", "document"])
def test_rows_that_share_work_run_together(shared):
    rng = random.Random(0)
    keys = rng.sample(list(range(50)) * 4, 200)
    prompts = [
        asking(f"question {row}", f"image {key}")
        if shared == "image"
        else asking("Instructions. " * 100 + f"{key} says " * 100 + f"question {row}")
        for row, key in enumerate(keys)
    ]
    order = [keys[row] for (row,) in scheduled(prompts, stage())]
    assert len(list(groupby(order))) == 50


def test_priority_comes_first_and_then_length():
    prompts = [
        asking("a"),
        asking("b" * 2000),
        asking("c", sampling={"max_tokens": 900}),
        asking("d", priority=-1),
    ]
    assert scheduled(prompts, stage(max_tokens=10)) == [[3], [2], [1], [0]]


def test_a_repeated_image_counts_once_against_the_memory_budget():
    prompts = [asking(str(row), "x" * 100) for row in range(70)]
    (block,) = blocks([(pa.table({"row": range(70)}), prompts)], stage(), b"", 1000, 1 << 30)
    assert block.num_bytes < 2 * 100_000


def test_the_digest_covers_content_but_not_where_it_came_from():
    def digest(salt=b"", **fields):
        return request_digest(Prompt(text="same", **fields), salt)[0]

    assert digest(media=(Media("image", b"1", "a.png", "one"),)) == digest(
        media=(Media("image", b"1", None, "one"),)
    )
    different = [
        digest(),
        digest(b"salt"),
        digest(adapter="a"),
        digest(sampling={"n": 2}),
        digest(text_pair=""),
    ]
    assert len(set(different)) == len(different)

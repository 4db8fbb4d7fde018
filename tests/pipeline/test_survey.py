"""Rows that share work come together from beyond the lookahead, and each keeps its own cells."""

import base64
import json
import os
import random
import shutil
from collections import Counter
from dataclasses import replace
from itertools import groupby
from types import SimpleNamespace

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from omni_batch import Stopped
from omni_batch.job import run_job
from omni_batch.pipeline import gather
from omni_batch.pipeline import survey as surveys
from omni_batch.pipeline.gather import surveyed_tables
from omni_batch.pipeline.keys import Keys, with_shared
from omni_batch.pipeline.read import ERROR, StageReader
from omni_batch.pipeline.survey import Survey
from omni_batch.plan import make_plan
from omni_batch.status import job_status
from omni_batch.store.ledger import INDEX
from tests.jobs import make_job, output, segments
from tests.stand_in import Backend

ITEMS, QUESTIONS = 300, 4
FEW_SHOT = "An example. " * 100


def document(item):
    return f"Document {item}. " * 40


def picture(item):
    return b"picture %d" % item


def chat(*content):
    return [
        {"role": "system", "content": [{"type": "text", "text": FEW_SHOT}]},
        {"role": "user", "content": list(content)},
    ]


def image_part(item):
    url = "data:image/png;base64," + base64.b64encode(picture(item)).decode()
    return {"type": "image_url", "image_url": {"url": url}}


def text_part(text):
    return {"type": "text", "text": text}


WITH_IMAGE = {"user": "{{ q }}", "images": "image"}
LAYOUTS = {
    "image bytes": (WITH_IMAGE, lambda item, q: {"image": picture(item), "q": q}),
    "image path": (WITH_IMAGE, lambda item, q: {"image": f"{item}.jpg", "q": q}),
    "image under many names": (
        WITH_IMAGE,
        lambda item, q: {"image": {"bytes": picture(item), "path": f"{item}-{q}.jpg"}, "q": q},
    ),
    "list of images": (
        WITH_IMAGE,
        lambda item, q: {"image": [{"bytes": picture(n), "path": None} for n in (0, item)], "q": q},
    ),
    "after a constant image": (
        WITH_IMAGE | {"images": ["example", "image"]},
        lambda item, q: {"example": picture(0), "image": picture(item), "q": q},
    ),
    "samples": (
        {"audio": "audio"},
        lambda item, q: {"audio": {"array": [item / 1000] * 50, "sampling_rate": 16000}, "q": q},
    ),
    "document column": (
        {"user": "{{ shots }} {{ document }} {{ q }}"},
        lambda item, q: {"shots": FEW_SHOT, "document": document(item), "q": q},
    ),
    "one text": ({"user": "{{ text }}"}, lambda item, q: {"text": FEW_SHOT + document(item) + q}),
    "token ids": ({"token_ids": "ids"}, lambda item, q: {"ids": [7] * 99 + [item] * 99 + list(q.encode())}),
    "chat": ({"messages": "chat"}, lambda item, q: {"chat": chat(text_part(document(item) + q))}),
    "chat with an image": (
        {"messages": "chat"},
        lambda item, q: {"chat": chat(text_part(q), image_part(item))},
    ),
    "chat as JSON": (
        {"messages": "chat"},
        lambda item, q: {"chat": json.dumps(chat(text_part(q), image_part(item)))},
    ),
    "duplicates": ({"user": "{{ a }} {{ b }}"}, lambda item, q: {"a": item // 20, "b": str(item % 20)}),
}


def pairs(order):
    found = [(item, f"question {n}?") for item in range(ITEMS) for n in range(QUESTIONS)]
    if order == "shuffled":
        random.Random(0).shuffle(found)
    return sorted(found, key=lambda pair: pair[1]) if order == "by question" else found


def job_over(root, rows, prompt, run=None, **settings):
    root.mkdir(exist_ok=True)
    pq.write_table(pa.Table.from_pylist(rows), root / "rows.parquet", row_group_size=500)
    return make_job(
        root,
        source={"path": str(root / "rows.parquet")},
        output={"keep": "all", "part_rows": 100},
        run={"lookahead_rows": 40, **(run or {})},
        prompt=prompt,
        sampling={"temperature": 0},
        **settings,
    )


def read_all(job, wait=True):
    """The tables of the main read, and the survey. Each row must come once, and as it is in the source."""
    plan = make_plan(job, lambda source: None)
    reader, rows = StageReader(plan, 0), range(plan.source.num_rows)
    pending = [np.arange(len(rows))]
    survey = Survey(reader, rows, pending, len(rows))
    if wait:
        survey.done.wait()
    tables = list(surveyed_tables(reader, rows, pending, survey))
    found, expected = pa.concat_tables(tables), pa.concat_tables(reader.tables(rows, pending))
    assert found.schema == expected.schema and found.sort_by(INDEX).to_pylist() == expected.to_pylist()
    return tables, survey


def appearances(tables, items):
    """In how many tables an item is, on average."""
    return sum(len({items[index] for index in table[INDEX].to_pylist()}) for table in tables) / len(
        set(items)
    )


@pytest.mark.parametrize("order", ["shuffled", "by question"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_rows_that_share_come_together(tmp_path, layout, order):
    prompt, row = LAYOUTS[layout]
    tables, _ = read_all(job_over(tmp_path, [row(*pair) for pair in pairs(order)], prompt))
    assert len(tables) > 1 and appearances(tables, [item for item, _ in pairs(order)]) == 1


@pytest.mark.parametrize("layout", LAYOUTS)
def test_rows_in_order_are_not_spilled(tmp_path, layout):
    prompt, row = LAYOUTS[layout]
    _, survey = read_all(job_over(tmp_path, [row(*pair) for pair in pairs("in order")], prompt))
    assert not survey._spill.runs


@pytest.mark.parametrize("kind", [pa.dictionary(pa.int32(), pa.string()), pa.large_string(), pa.json_()])
def test_other_column_types_come_through_the_spill(tmp_path, kind):
    items = [item for item, _ in pairs("shuffled")]
    job = job_over(tmp_path, [{"q": ""}], {"user": "{{ document }} {{ q }}"})
    table = pa.table(
        {
            "document": pa.array([json.dumps(document(item)) for item in items]).cast(kind),
            "q": pa.array([json.dumps(q) for _, q in pairs("shuffled")]).cast(kind),
            "vector": pa.FixedShapeTensorArray.from_numpy_ndarray(np.arange(2.0 * len(items)).reshape(-1, 2)),
            "tags": pa.array([{"item": item} for item in items], pa.map_(pa.string(), pa.int64())),
        }
    )
    pq.write_table(table, tmp_path / "rows.parquet", row_group_size=500)
    assert appearances(read_all(job)[0], items) == 1


def test_followers_are_spilled_without_the_cell_that_they_share(tmp_path):
    rows = [{"image": picture(item) * 1000, "q": q} for item, q in pairs("shuffled")]
    tables, survey = read_all(job_over(tmp_path, rows, WITH_IMAGE, {"lookahead_mb": 1}))
    assert survey._spill.row_bytes < 200
    assert appearances(tables, [row["image"] for row in rows]) < 1.01
    assert max(table.nbytes for table in tables) < 1 << 19


def test_a_group_is_cut_only_past_the_size_of_a_batch(tmp_path, monkeypatch):
    monkeypatch.setattr(gather, "BATCH_BYTES", 1 << 20)
    items = [0, 1, 2] * 4 + [0, 1] * 20
    rows = [{"image": picture(item) * 10_000, "q": str(row)} for row, item in enumerate(items)]
    tables, _ = read_all(job_over(tmp_path, rows, WITH_IMAGE, {"lookahead_mb": 1}))
    assert max(table.nbytes for table in tables) < 1.2 * gather.BATCH_BYTES
    assert [2, 5, 8, 11] in [table[INDEX].to_pylist() for table in tables]


def test_columns_may_have_the_names_that_the_survey_uses(tmp_path, backend):
    names = ["__error", "__leader", "__row", "___row", "__file"]
    rows = [{name: f"{name}{item}" for name in names} for item, _ in pairs("shuffled")]
    job = job_over(tmp_path, rows, {"user": "{{ __leader }}"})
    assert run_job(job)["rows_computed"] == ITEMS
    found = output(make_plan(job, lambda source: None))
    assert [{name: row[name] for name in names} for row in found] == rows
    assert all(row["generation"] == row["__leader"] + "~greedy" for row in found)


def test_what_fits_in_the_lookahead_is_not_surveyed(tmp_path):
    rows = [{"image": picture(item), "q": q} for item, q in pairs("shuffled")]
    assert read_all(job_over(tmp_path, rows, WITH_IMAGE, {"lookahead_rows": 2000}))[1]._spill is None


@pytest.mark.parametrize("seed", range(25))
def test_any_rows_come_once_however_far_the_survey_gets(tmp_path, monkeypatch, caplog, seed):
    chance = random.Random(seed)
    monkeypatch.setattr(surveys, "RUN_ROWS", chance.choice([1, 50, 1000]))
    monkeypatch.setattr(surveys, "RUN_BYTES", chance.choice([2000, 1 << 20]))
    monkeypatch.setattr(surveys, "REACH_PARTS", chance.choice([2, 1000]))
    free = chance.choice([20_000, 100_000, 1 << 30, 1 << 30])
    monkeypatch.setattr(shutil, "disk_usage", lambda folder: SimpleNamespace(free=free))
    prompt, row = chance.choice(list(LAYOUTS.values()))
    items = chance.choice([1, 3, 200])
    rows = [row(chance.randrange(items), str(chance.randrange(50))) for _ in range(chance.randint(41, 900))]
    rows[1:] = [{key: None if chance.random() < 0.05 else v for key, v in each.items()} for each in rows[1:]]
    read_all(job_over(tmp_path, rows, prompt), wait=chance.random() < 0.7)
    assert all("is full" in record.message for record in caplog.records)


@pytest.mark.parametrize(
    "cells",
    [
        [["ab", "c"], ["a", "bc"], ["abc"], ["ab:2c"], ["abc", ""], ["abc", None], [], [""], [None], ["!"]],
        [[[1], [2]], [[1, 2]], [[1, 2], []], [[1, None]], [None, [1, 2]], [[]], []],
        [{"a": "1", "b": ""}, {"a": "", "b": "1"}, {"a": "1", "b": None}, {"a": None, "b": None}],
        [[0.0], [-0.0], [0.1], [0.1 + 1e-17, 0.0], [np.nextafter(0.1, 1)]],
    ],
)
def test_cells_have_one_key_only_if_they_are_equal(cells):
    table = pa.table({"cell": cells * 3}).slice(len(cells))
    keys = list(map(tuple, Keys(table, ["cell"])(table).tolist()))
    assert keys[: len(cells)] == keys[len(cells) :] and len(set(keys)) == len(cells)


@pytest.fixture
def backend(monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda _: None)
    monkeypatch.setattr(surveys, "HEAD_START_S", 60)
    return Backend().install(monkeypatch)


def shuffled_job(root, replicas):
    rows = [{"image": picture(item), "q": q} for item, q in pairs("shuffled")]
    job = job_over(root, rows, WITH_IMAGE)
    cluster = job.cluster.model_copy(update={"replicas": replicas})
    return job.model_copy(update={"cluster": cluster}), [
        f"{r['q']}{r['image'].decode()}~greedy" for r in rows
    ]


@pytest.mark.parametrize("replicas", [1, 3])
def test_each_image_is_sent_in_one_batch(tmp_path, backend, replicas):
    job, answers = shuffled_job(tmp_path, replicas)
    assert run_job(job)["rows_computed"] == len(answers)
    plan = make_plan(job, lambda source: None)
    assert [row["generation"] for row in output(plan)] == answers and not segments(plan)
    sent = Counter(
        image for batch in backend.batches for image, _ in groupby(w.prompt.media[0].digest for w in batch)
    )
    assert len(sent) == ITEMS and sent.total() < 1.25 * ITEMS


@pytest.mark.parametrize("trouble", ["stop_after", "kill_after"])
@pytest.mark.parametrize("answered", [100, 700])
def test_rows_from_beyond_a_unit_outlive_a_stop_or_their_replica(tmp_path, backend, trouble, answered):
    job, answers = shuffled_job(tmp_path, 2)
    setattr(backend, trouble, answered)
    if trouble == "stop_after":
        with pytest.raises(Stopped):
            run_job(job)
        assert job_status(job.output.path)["rows"] == len(backend.works) < len(answers)
    assert run_job(job)["status"] == "complete"
    plan = make_plan(job, lambda source: None)
    assert [row["generation"] for row in output(plan)] == answers and not segments(plan)
    assert len(backend.works) == len(answers)


def test_a_null_image_stays_null_when_its_row_is_pulled_forward():
    cells = [{"bytes": b"x", "path": "a"}, None, {"bytes": None, "path": "b"}]
    table = pa.table({"image": cells, "q": list("abc")})
    followers = Keys(table, ["image"]).without_shared(table)
    assert with_shared(followers, table, np.arange(3)).to_pylist() == table.to_pylist()


def test_a_row_that_fails_only_in_the_main_read_comes_once(tmp_path, monkeypatch):
    rows = [{"image": picture(row % 2), "q": str(row)} for row in range(100)]
    reader = StageReader(make_plan(job_over(tmp_path, rows, WITH_IMAGE), lambda source: None), 0)
    every, pending = range(len(rows)), [np.arange(len(rows))]
    survey = Survey(reader, every, pending)
    survey.done.wait()
    read = reader.plan.source.read

    def failing(*arguments):
        return (replace(batch, errors={2 - batch.first_index: "gone"}) for batch in read(*arguments))

    monkeypatch.setattr(reader.plan.source, "read", failing)
    found = pa.concat_tables(surveyed_tables(reader, every, pending, survey))
    assert sorted(found[INDEX].to_pylist()) == list(every)
    assert found.filter(found[ERROR].is_valid())[INDEX].to_pylist() == [2]

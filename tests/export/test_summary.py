import io
import json

import datasets
import duckdb
import pandas as pd
import pyarrow as pa
import pyarrow.dataset
import pyarrow.parquet as pq
import pytest
from PIL import Image

from omni_batch.export.summary import record_run
from omni_batch.store.ledger import INDEX
from tests.jobs import SCHEMA, answers, expected, make_job, planned, shards, work

DONE = {"status": "complete", "rows_computed": 12, "rows_reused": 0, "timings": {"total_s": 1.5}}


def stored(plan):
    return json.loads(plan.folder.read("summary.json"))


def test_the_last_shard_completes_the_summary_and_the_card(tmp_path, storage):
    plan = planned(tmp_path, output=storage)
    first, second = shards(24, 2)
    work(plan, second)
    assert record_run(plan, second, DONE)["status"] == "incomplete"
    assert record_run(plan, first, {"status": "stopped"})["status"] == "stopped"
    assert "README.md" not in plan.folder.entries()
    work(plan, first, failing={3})
    summary = record_run(plan, first, DONE)
    assert summary == stored(plan) and summary.items() >= {**DONE, "rows": 24, "errors": 1}.items()
    assert summary["tokens"] == {"prompt": 23 * 7, "output": 23 * 3}
    assert "vllm" in summary["versions"] and "README.md" in plan.folder.entries()


def test_a_late_incomplete_summary_does_not_outlive_a_complete_one(tmp_path, monkeypatch):
    slow, fast = planned(tmp_path), planned(tmp_path)
    work(slow, range(12))
    write = slow.folder.write

    def overtaken(name, data):
        work(fast, range(12, 24))
        assert record_run(fast, range(12, 24), DONE)["status"] == "complete"
        write(name, data)

    monkeypatch.setattr(slow.folder, "write", overtaken)
    record_run(slow, range(12), DONE)
    assert stored(fast)["status"] == "complete" and stored(fast)["rows"] == 24


def test_too_many_errors_fail_the_job_and_are_grouped_by_cause(tmp_path):
    plan = planned(tmp_path)
    work(plan, failing={1, 11, 21}, samples=2)
    summary = record_run(plan, range(24), DONE)
    assert (summary["status"], summary["errors_by_stage"]) == ("failed", {"decode": 3})
    assert summary["error_causes"] == [{"stage": "decode", "message": "cannot decode '1.jpg'", "rows": 3}]


@pytest.mark.parametrize("format", ["parquet", "arrow"])
def test_common_readers_take_the_output_as_it_is(tmp_path, format):
    prompt = {"user": "```\n---\n<script>{{ id }}</script>"}
    plan = planned(tmp_path, output={"format": format}, prompt=prompt)
    failing = {3, *range(20, 24)}
    work(plan, failing=failing)
    record_run(plan, range(24), DONE)
    data, right = tmp_path / "out/data", expected(24, failing)
    dataset = pyarrow.dataset.dataset(data, format=format)
    assert dataset.to_table().to_pylist() == right
    loaded = datasets.load_dataset(str(data.parent), split="train", cache_dir=str(tmp_path / "cache"))
    assert loaded.to_list() == right
    if format == "parquet":
        frame = pd.read_parquet(data)
        vectors = duckdb.sql(f"select vector from '{data}/*.parquet' order by id").fetchall()
        assert [vector and list(vector) for (vector,) in vectors] == [row["vector"] for row in right]
    else:
        frame = pd.concat(map(pd.read_feather, sorted(data.iterdir())))
    assert set(frame["id"][frame["vector"].isna()]) == failing
    assert "<script>" not in (data.parent / "README.md").read_text().partition("\n````yaml\n")[0]


@pytest.mark.parametrize("format", ["parquet", "arrow"])
def test_kept_media_are_still_features(tmp_path, format):
    make_job(tmp_path)
    png = io.BytesIO()
    Image.new("RGB", (3, 2)).save(png, "PNG")
    features = datasets.Features(image=datasets.Image(), audio=datasets.Audio(), dropped=datasets.Image())
    source = pa.Table.from_pylist([{"image": {"bytes": png.getvalue()}}], features.arrow_schema)
    pq.write_table(source, tmp_path / "in.parquet")
    plan = planned(tmp_path, output={"format": format, "keep": ["image", "audio"]})
    with plan.ledger(0).writer(range(1)) as writer:
        writer.add(
            answers([0]).append_column("image", source["image"]).append_column("audio", source["audio"])
        )
    record_run(plan, range(1), DONE)
    loaded = datasets.load_dataset(str(tmp_path / "out"), split="train", cache_dir=str(tmp_path / "cache"))
    assert loaded.select_columns("image")[0]["image"].size == (3, 2)
    assert isinstance(loaded.features["audio"], datasets.Audio) and "dropped" not in loaded.features


@pytest.mark.parametrize("format", ["parquet", "arrow"])
def test_no_rows_give_an_empty_dataset_with_the_schema(tmp_path, format):
    plan = planned(tmp_path, rows=0, output={"format": format})
    assert work(plan) == []
    plan.ledger(0).write_empty(SCHEMA)
    assert record_run(plan, range(0), DONE).items() >= {"status": "complete", "rows": 0}.items()
    table = pyarrow.dataset.dataset(tmp_path / "out/data", format=format).to_table()
    assert table == SCHEMA.empty_table().drop_columns(INDEX)


def test_no_credential_is_recorded(tmp_path, s3, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "token-from-environment")
    secrets = ["token-from-environment", "token-in-the-job", "loopback/s3+secret", "loopback-key"]
    plan = planned(
        tmp_path, output=s3, engine={"hf_token": secrets[1]}, prompt={"user": "{{ id }} " + secrets[0]}
    )
    work(plan)
    record_run(plan, range(24), {**DONE, "message": " ".join(secrets)})
    for name in ("summary.json", "README.md", ".omni_batch/plan.json"):
        text = plan.folder.read(name).decode()
        assert "***" in text and not [secret for secret in secrets if secret in text]

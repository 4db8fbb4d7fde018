import io
import os
import shutil
from pathlib import Path
from unittest import mock

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

import omni_batch
from omni_batch.backend.measures import Order
from omni_batch.backend.messages import StageSettings, Work
from omni_batch.config import Limits, Stage
from omni_batch.config.load import load_job
from omni_batch.dry_run import dry_run, sample
from omni_batch.errors import JobError
from omni_batch.plan import make_plan
from omni_batch.records import Media, Prompt
from tests.jobs import make_job, planned, work
from tests.models import SPEECH
from tests.reference import tone

SYSTEM = "You are brief, and you say so in more words than two cache blocks can hold."


@pytest.fixture(scope="module")
def weightless(tiny_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("weightless") / "model"
    return str(shutil.copytree(tiny_model, folder, ignore=shutil.ignore_patterns("*.safetensors")))


def unless_skipped(row):
    return row["q"] != "skip"


def test_a_small_job_is_foretold_exactly(tmp_path, tiny_model, run_rows, capfd):
    job = {
        "model": {"name": tiny_model},
        "prompt": {"system": SYSTEM, "user": "{{ q }}", "function": {"call": unless_skipped}},
        "sampling": {"temperature": 0, "max_tokens": 4, "ignore_eos": True},
        "embeddings": {"states": {"pool": "none", "span": "all", "dtype": "float16"}},
        "output": {"include": ["prompt_token_ids"]},
        "run": {"max_error_rate": 1},
    }
    # With its template, 410 fills the context exactly, which only the engine's own checks refuse.
    questions = ["clear\x1b[2J\r", None, "b", "b", "skip", "x" * 600, "y" * 410, "z" * 409, "c"]
    rows = run_rows(job, [{"q": q} for q in questions], output={"path": tmp_path / "real"})
    good = [row for row in rows if row["generation"] is not None]
    capfd.readouterr()

    changed = [{"q": q} for q in [*questions[:-1], "d"]]
    overrides = {"output.path": tmp_path / "dry", "source.data": changed, "run.reuse": str(tmp_path / "real")}
    figures = dry_run(load_job(job, overrides=overrides))
    printed, chatter = capfd.readouterr()

    assert not (tmp_path / "dry").exists()
    assert (figures["status"], figures["sample"]["is_whole"], chatter) == ("dry_run", True, "")
    assert figures["prompts"][0]["text"] == f"<s>system: {SYSTEM}\nuser: clear\x1b[2J\r\nassistant:"
    assert figures["prompts"][1]["error"] == rows[1]["error"]
    assert "user: clear\\x1b[2J\\r\nassistant:" in printed
    assert "\x1b" not in printed and "INFO" not in printed

    assert figures["tokens"]["prompt"] == run_rows.summary["tokens"]["prompt"]
    assert figures["tokens"]["longest_prompt"] == 511
    assert figures["tokens"]["output_at_most"] == run_rows.summary["tokens"]["output"]
    counts = {
        name: figures[f"rows_{name}"] for name in ("over_long", "bad", "filtered", "duplicate", "reusable")
    }
    assert counts == {"over_long": 2, "bad": 1, "filtered": 1, "duplicate": 1, "reusable": len(good) - 1}
    assert figures["shared"]["prefix_tokens"] == 0 == run_rows.summary["engine"]["cache_hit_rate"]
    states = figures["output_bytes"]["columns"]["states"]
    assert states["at_most"] == sum(len(row["states"]) for row in good) * 128 * 2


@pytest.mark.parametrize(
    ("prompt", "embeddings", "shared"),
    [
        ({"answer": "!"}, {}, 2 * 64),
        ({"choices": ["ab", "cd"]}, {"mean": {}}, 2 * 64),
        ({"answer": "!"}, {"states": {"pool": "none"}}, 0),
        ({}, {}, 0),
    ],
)
def test_scoring_is_promised_only_the_sharing_that_it_gets(weightless, prompt, embeddings, shared):
    prompt = {"text": "{{ q }}", **prompt}
    stage = Stage(task="likelihood", model={"name": weightless}, prompt=prompt, embeddings=embeddings)
    texts = tuple(prompt.get("choices", prompt.get("answer", ""))) or None
    found = measured(stage, *(Prompt(text=SYSTEM + end, continuations=texts) for end in "123"))
    assert sum(each.shared_tokens for each in found) == shared
    assert found[0].text == f"<s>{SYSTEM}1{texts[0] if texts else ''}" and not found[0].max_output_tokens


def test_it_fails_where_every_row_is_bad(tmp_path, weightless, capsys):
    job = {"model": weightless, "prompt": {"text": "{{ q.missing }}"}, "output": tmp_path / "out"}
    with pytest.raises(omni_batch.RunError, match="every row"):
        omni_batch.run(job, source={"data": [{"q": "a"}, {"q": "b"}]}, run={"dry_run": True})
    assert "2 seen at template" in capsys.readouterr().out


def test_every_piece_of_a_long_clip_is_counted():
    stage = Stage(model={"name": SPEECH}, prompt={"audio": "clip", "language": "en"})
    short, long = measured(stage, *(Prompt(media=(Media("audio", tone(s), digest=str(s)),)) for s in (1, 70)))
    assert (long.prompt_tokens, long.media_items) == (3 * short.prompt_tokens, 1)


def measured(stage, *prompts):
    from omni_batch.worker.measure import findings

    works = [Work(number, prompt, "") for number, prompt in enumerate(prompts)]
    with mock.patch.dict(os.environ):  # making a config for a CPU sets variables
        order = Order([StageSettings(stage, frozenset(), Limits())], works, 1, 60, 1, 1 << 33)
        return list(findings(order).outcomes.values())


def test_a_large_job_in_stages_is_estimated_with_no_weights(tmp_path, weightless, capsys):
    lengths = [10] * 150_000 + [200] * 30_000 + [600] * 20_000  # sorted, so the first rows would mislead
    texts = pa.array(f"{n:06}".ljust(length) for n, length in enumerate(lengths))
    job = {
        "model": {"name": weightless},
        "source": {"data": pa.table({"q": texts})},
        "sampling": {"max_tokens": 100},
        "stages": [
            {"name": "first", "prompt": {"text": "{{ q }}"}, "embeddings": {"states": {"pool": "none"}}},
            {"name": "second", "prompt": {"text": "{{ first_generation }}"}},
        ],
        "output": {"path": tmp_path / "out"},
    }
    figures = dry_run(load_job(job))
    printed = capsys.readouterr().out

    tokens = sum(length + 1 for length in lengths if length < 512)
    assert figures["sample"]["rows_read"] == 1024
    assert figures["rows_over_long"] == pytest.approx(20_000, rel=0.35)
    assert figures["tokens"]["prompt"] == pytest.approx(tokens, rel=0.35)
    states = figures["output_bytes"]["columns"]["first_states"]
    assert states["at_most"] == pytest.approx(figures["tokens"]["prompt"] * 128 * 4)
    assert "embeddings.states keeps a vector for every token, which comes to 3." in printed
    assert all(words in printed for words in ("max_error_rate", "A sample misses", "later stages (second)"))


def test_what_only_vllm_can_tell_is_a_job_error(tmp_path, weightless):
    with pytest.raises(JobError, match=r"sampling\.max_token: .* Did you mean 'max_tokens'"):
        dry_run(make_job(tmp_path, model={"name": weightless}, sampling={"max_token": 1}))


def test_a_wrong_column_or_another_jobs_folder_is_a_job_error(tmp_path):
    with pytest.raises(JobError, match="Did you mean 'id'"):
        dry_run(make_job(tmp_path, prompt={"user": "{{ ids }}"}))
    assert not (tmp_path / "out").exists()
    work(planned(tmp_path))
    with pytest.raises(JobError, match="holds a different job"):
        dry_run(make_job(tmp_path, sampling={"seed": 1}))


def test_overwrite_deletes_nothing_in_a_dry_run(tmp_path):
    def files():
        return {path: path.read_bytes() for path in Path(tmp_path, "out").rglob("*") if path.is_file()}

    work(planned(tmp_path))
    before = files()
    planned(tmp_path, sampling={"seed": 1}, run={"overwrite": True, "dry_run": True})
    assert files() == before


def test_fetching_stops_at_its_limit_and_a_missing_file_is_its_rows_error(tmp_path, monkeypatch):
    file = io.BytesIO()
    Image.new("RGB", (4, 4)).save(file, "PNG")
    (tmp_path / "a.png").write_bytes(file.getvalue())
    job = {
        "model": {"name": str(tmp_path)},
        "source": {"data": [{"image": str(tmp_path / name)} for name in ["gone.png", *["a.png"] * 39]]},
        "prompt": {"user": "?", "images": "image"},
        "output": {"path": tmp_path / "out"},
    }
    monkeypatch.setattr(sample, "FETCH_S", -1)
    found = sample.read_sample(make_plan(load_job(job), lambda source: None))
    assert (len(found.requests), found.fetched) == (40, sample.FETCH_THREADS)
    assert "gone.png" in found.requests[0].prompt.message
    assert found.requests[1].prompt.media[0].content == file.getvalue()


def test_requests_are_hashed_as_in_a_real_run(tmp_path):
    pq.write_table(
        pa.table({"own": ['{"temperature": 0}', '{"temperature": 0.0}']}), tmp_path / "own.parquet"
    )
    prompt = {"user": "same", "per_row": {"sampling": "own"}}
    found = sample.read_sample(
        planned(tmp_path, source={"path": str(tmp_path / "own.parquet")}, prompt=prompt)
    )
    assert [len(request.positions) for request in found.requests] == [2]

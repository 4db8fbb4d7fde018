"""No two rows or stages get one sampled answer, and equal requests are found. On the stand-in worker."""

from contextlib import closing
from pathlib import Path

import pyarrow as pa
import pytest

import omni_batch
from omni_batch import Stopped
from omni_batch.config.load import load_job
from omni_batch.plan import make_plan
from omni_batch.reuse.sample_assignment import Claims
from omni_batch.runner.log import Log
from omni_batch.runner.rows import run_rows
from omni_batch.runner.shared_meter import SharedMeter
from tests.stand_in import Backend, seeded_draw, without_skips

SEEDED = {"temperature": 1, "seed": 5}
TWINS = [{"name": name, "prompt": {"user": "{{ q }}"}} for name in "xy"]


@pytest.fixture(autouse=True)
def backend(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("model").mkdir()
    return Backend().install(monkeypatch)


def run(path, data, reuse=(), retry=False, **job):
    job = {"model": {"name": "model"}, "prompt": None if "stages" in job else {"user": "{{ q }}"}, **job}
    source = {"path": data} if isinstance(data, str) else {"data": data}
    options = {"reuse": list(reuse), "retry_errors": retry, "max_error_rate": 1}
    run.summary = omni_batch.run(job, source=source, output={"path": path, "part_rows": 2}, run=options)
    return run.summary.dataset().to_table().to_pydict()


def test_two_stages_with_one_prompt_and_seed_draw_apart():
    rows = run("out", [{"q": "a"}], stages=TWINS, sampling=SEEDED)
    assert rows["x_generation"] == ["a~" + seeded_draw(5, f"{rows['source_file'][0]}:0", 0)]
    assert rows["y_generation"] != rows["x_generation"]


@pytest.mark.parametrize("names", ["xy", "yx", "uv"])
def test_reused_they_keep_an_answer_each(names):
    old = run("old", [{"q": "a"}], stages=TWINS)
    new = run("new", [{"q": "a"}], ["old"], stages=[TWINS[0] | {"name": name} for name in names])
    assert run.summary["rows_computed"] == 0
    assert [new[f"{name}_generation"] for name in sorted(names)] == [old["x_generation"], old["y_generation"]]


def test_one_earlier_stage_serves_only_one_of_them():
    old = run("old", [{"q": "a"}], stages=TWINS[1:], sampling=SEEDED)
    new = run("new", [{"q": "a"}], ["old"], stages=TWINS, sampling=SEEDED)
    assert new["x_generation"] != new["y_generation"] == old["y_generation"]


@pytest.mark.parametrize("reuse_in_retry", [["old"], []])
def test_a_mended_row_does_not_get_the_answer_of_its_twin(reuse_in_retry):
    job = {"prompt": {"user": "{{ q }}", "images": "image"}, "sampling": SEEDED}
    Path("here.png").write_text("pixels")
    old = run("old", [{"q": "a", "image": "here.png"}], **job)
    data = [{"q": "a", "image": name} for name in ("late.png", "here.png")]
    assert run("new", data, ["old"], **job)["generation"] == [None, *old["generation"]]
    Path("late.png").write_text("pixels")
    mended, kept = run("new", data, reuse_in_retry, retry=True, **job)["generation"]
    assert mended not in (None, kept) and [kept] == old["generation"]


def test_a_job_that_reuses_its_own_twin_draws_none_of_its_answers_again():
    job = {"prompt": {"user": "{{ q }}", "images": "image"}, "sampling": SEEDED}
    data = [{"q": "a", "image": name} for name in ("here.png", "late.png", "here.png")]
    Path("here.png").write_text("pixels")
    run("first", data[:1], **job)
    run("second", data, ["first"], **job)
    Path("late.png").write_text("pixels")
    assert len(set(run("third", data, ["second"], **job)["generation"])) == 3


def test_a_reused_folder_that_changes_in_mid_job_gives_no_answer_twice(backend):
    data = [{"q": "a", "image": name} for name in ("late.png", "here.png")]
    job = {"prompt": {"user": "{{ q }}", "images": "image"}}
    Path("here.png").write_text("pixels")
    run("old", data, **job)
    Path("late.png").write_text("pixels")
    backend.stop_after = 0
    with pytest.raises(Stopped):
        run("new", data, ["old"], **job)
    run("old", data, retry=True, **job)
    assert len(set(run("new", data, ["old"], **job)["generation"])) == 2


def test_rows_with_no_request_do_not_stop_reuse():
    Path("rows.jsonl").write_text('{"q": "a"}\n{"q": null}\n{"q": \n{"q": "skip"}\n')
    prompt = {"user": "{{ q }}", "function": without_skips}
    old = run("old", "rows.jsonl", prompt=prompt)
    assert run("new", "rows.jsonl", ["old"], prompt=prompt) == old
    assert [run.summary[key] for key in ("rows_reused", "errors", "filtered")] == [1, 2, 1]


def numbered(kind):
    return {
        "engine": {"hf_overrides": {"rope_theta": kind(10_000)}},
        "sampling": {"temperature": kind(0), "logit_bias": {5: kind(-100)}},
        "prompt": {"user": "{{ q }}", "per_row": {"sampling": "own"}},
    }, [{"q": "a", "own": {"top_p": kind(1)}}]


def test_whole_numbers_hash_alike_as_integers_and_floats():
    (job, data), (floats, float_data) = numbered(int), numbered(float)
    old = run("old", data, **job)
    assert run("fresh", float_data, **floats)["request_hash"] == old["request_hash"]
    run("new", float_data, ["old"], **floats)
    assert run.summary["rows_reused"] == 1


def test_a_schemas_numbers_are_hashed_as_written():
    def hashed(value):
        sampling = {"structured_outputs": {"json": {"const": value}}}
        return run(f"out-{value}", [{"q": "a"}], sampling=sampling)["request_hash"]

    assert hashed(1) != hashed(1.0)


def test_each_claim_is_counted_once_by_a_replica_of_many_units(monkeypatch):
    data = [{"q": str(row % 7)} for row in range(60)]
    old = run("old", data)
    job = {"model": "model", "source": {"data": data}, "prompt": {"user": "{{ q }}"}, "run": {"reuse": "old"}}
    plan = make_plan(load_job(job | {"output": {"path": "new", "part_rows": 2}}), lambda source: None)
    count_next, counted = Claims._count_next, []
    monkeypatch.setattr(Claims, "_count_next", lambda *args: counted.append(count_next(*args)))

    def copy(starts):
        with closing(SharedMeter()) as meter, closing(Log(plan)) as log:
            run_rows(plan, [range(start, start + 2) for start in starts], meter, log)

    copy(range(10, 60, 2))
    assert len(counted) == 30
    copy(range(0, 10, 2))  # as when a lost replica's units are handed out again
    assert pa.concat_tables(plan.ledger(0).read(range(60)))["generation"].to_pylist() == old["generation"]

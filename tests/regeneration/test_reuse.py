import random
from collections import Counter
from itertools import pairwise
from types import SimpleNamespace

import numpy as np
import pytest

from omni_batch import JobError
from omni_batch.backend.messages import Result
from omni_batch.columns.table import Answer, Widths
from omni_batch.config.load import load_job
from omni_batch.io.budget import Budget
from omni_batch.pipeline.branches import MAX_BRANCHES
from omni_batch.pipeline.feed import Feed, Reading
from omni_batch.pipeline.read import read_inputs
from omni_batch.pipeline.results import results_tables
from omni_batch.pipeline.row_writer import RowWriter
from omni_batch.plan import make_plan
from omni_batch.records import Prompt
from omni_batch.reuse import count_reusable
from omni_batch.reuse.copy import Copier
from omni_batch.reuse.sample_assignment import NO_COPY, Claims, Count, as_requests
from omni_batch.runner.workers import Workers

SAMPLED = {"temperature": 1.5, "seed": 0}


def questions(texts):
    return [{"q": text} for text in texts]


def counts(run_rows):
    return run_rows.summary["rows_reused"], run_rows.summary["rows_computed"]


@pytest.fixture
def forbid_workers(monkeypatch):
    return lambda: monkeypatch.setattr(Workers, "for_stage", lambda *_: pytest.fail("a worker was wanted"))


def test_only_edited_rows_are_computed(run_rows, job, tmp_path):
    job |= {"embeddings": {"vec": {"span": "all"}, "each": {"pool": "none", "dtype": "float16"}}}
    data = [{"q": f"question {n}", "note": n} for n in range(30)]
    old = {"path": tmp_path / "old", "prefix": "old_", "part_rows": 7, "include": ["logprobs"]}
    before = {row["q"]: row for row in run_rows(job, data, output=old)}

    edited = [{"q": row["q"], "note": -row["note"]} for row in data[3:]] + questions(["new", "question 5"])
    random.Random(0).shuffle(edited)
    output = {"format": "arrow", "part_rows": 4, "include": ["logprobs"]}
    after = run_rows(job, edited, output=output, run={"reuse": [str(old["path"])], "lookahead_rows": 10})

    assert counts(run_rows) == (28, 1)
    assert [(row["q"], row["note"]) for row in after] == [(row["q"], row.get("note")) for row in edited]
    assert [row["source_row"] for row in after] == list(range(29))
    for row in after:
        for name in ("generation", "vec", "each", "logprobs", "request_hash") if row["q"] != "new" else ():
            assert row[name] == before[row["q"]]["old_" + name]

    overrides = {"source.data": data, "output": output | {"path": "new"}, "run.reuse": str(old["path"])}
    planned = load_job(job, overrides=overrides)
    prompts = [Prompt([{"role": "user", "content": row["q"]}]) for row in edited]
    assert count_reusable(planned, 0, prompts) == 28


def test_no_worker_starts_when_every_sample_is_there(run_rows, job, tmp_path, forbid_workers):
    job["sampling"] |= SAMPLED | {"n": 3}
    data = questions("abab")
    before = run_rows(job, data, output={"path": tmp_path / "old", "format": "arrow"})
    forbid_workers()
    assert run_rows(job, data, run={"reuse": str(tmp_path / "old")}) == before
    assert counts(run_rows) == (4, 0)


def test_failed_rows_and_other_settings_are_not_reused(run_rows, job, tmp_path):
    data, run = questions(["good", "x" * 600]), {"max_error_rate": 1}
    run_rows(job, data, output={"path": tmp_path / "old"}, run=run)
    run["reuse"] = str(tmp_path / "old")
    assert [bool(row["error"]) for row in run_rows(job, data, run=run)] == [False, True]
    assert counts(run_rows)[0] == 1
    run_rows(job, data, run=run, sampling={"max_tokens": 3})
    assert counts(run_rows)[0] == 0


def test_repeated_sampled_prompts_stay_distinct_over_shards_and_generations(run_rows, job, tmp_path):
    job["sampling"] |= SAMPLED
    old, copy, new = (str(tmp_path / name) for name in ("old", "copy", "new"))
    before = run_rows(job, questions("xxaaaa"), output={"path": old})
    run_rows(job, questions("aaa"), output={"path": copy}, run={"reuse": old})

    reused = 0
    for shard in (2, 0, 1):  # rows 4 and 5 are computed, in the places of answers that moved to rows 2 and 3
        run = {"reuse": [copy, old], "shard": f"{shard}/3"}
        after = run_rows(job, questions("aaaaaa"), output={"path": new, "part_rows": 3}, run=run)
        reused += counts(run_rows)[0]
    answers = [row["generation"] for row in after]
    assert reused == 4
    assert answers[:4] == [row["generation"] for row in before[2:]]
    assert len(set(answers)) == 6


def test_each_stage_reuses_on_its_own(run_rows, job, tmp_path):
    def staged(second):
        stages = [{"name": "draft", "prompt": job["prompt"]}, {"name": "final", "prompt": {"user": second}}]
        return {**job, "prompt": None, "stages": stages}

    old = str(tmp_path / "old")
    before = run_rows(staged("{{ draft_generation }} {{ q }}"), questions("abc"), output={"path": old})
    after = run_rows(staged("{{ draft_generation }} {{ q }}"), questions("cbd"), run={"reuse": old})
    assert counts(run_rows) == (4, 2)
    assert after[0] == before[2] | {"source_row": 0}
    run_rows(staged("{{ q }}: {{ draft_generation }}"), questions("abc"), run={"reuse": old})
    assert counts(run_rows) == (3, 3)


def test_media_are_known_by_content_and_not_by_path(job, tmp_path):
    """The tiny model takes no images, so the earlier rows are committed here, hashed by the loop's feed."""

    def planned(files, folder, **overrides):
        data = [{"q": "?", "image": str(tmp_path / name)} for name in files]
        overrides |= {"source.data": data, "prompt.images": "image", "output.path": tmp_path / folder}
        return make_plan(load_job(job, overrides=overrides), lambda source: None)

    for name in "ab":
        (tmp_path / name).write_text(name)
    old = planned("ab", "old")
    reading = Reading(read_inputs(old, 0, range(2), [np.arange(2)]))
    feed, requests = Feed(old, 0, [reading], Budget(old.job.run)), []
    while not feed.exhausted:
        requests += feed.get(Widths(), is_idle=True) or []
    finished = [
        (request, Result(request.id, [Answer(generation=request.prompt.media[0].content.decode())]))
        for request in requests
    ]
    with old.ledger(0).writer(range(2)) as writer:
        RowWriter(old, 0, writer).add(*next(results_tables(old, 0, Widths(), finished, 1 << 20)))

    (tmp_path / "a").rename(tmp_path / "moved")
    (tmp_path / "a").write_text("edited")
    new, copied = planned(["a", "b", "moved", "missing"], "new", run={"reuse": str(tmp_path / "old")}), []
    rows = RowWriter(new, 0, SimpleNamespace(add=copied.append, table_bytes=0))
    assert sum(Copier(new, 0, Budget(new.job.run), rows).copy([np.arange(4)])) == 2
    assert copied[0].select(["source_row", "generation"]).to_pydict() == {
        "source_row": [1, 2],
        "generation": ["b", "a"],
    }


def test_a_wrong_folder_is_refused_before_anything_is_deleted(run_rows, job, tmp_path):
    old = tmp_path / "old"
    run_rows(job, questions("a"), output={"path": old})
    for wrong in (tmp_path / "missing", old / "data", old / "summary.json"):
        with pytest.raises(JobError, match=r"run\.reuse: .* is not the output folder"):
            run_rows(job, questions("a"), run={"reuse": str(wrong)})
    with pytest.raises(JobError, match=r"is also output\.path"):
        run_rows(job, questions("b"), output={"path": old}, run={"reuse": f"{old}/", "overwrite": True})
    (part,) = (old / "data").iterdir()
    part.write_bytes(b"damaged")
    with pytest.raises(JobError, match=r"run\.reuse: cannot read"):
        run_rows(job, questions("a"), run={"reuse": str(old)})


@pytest.mark.parametrize("seed", range(10))
def test_claims_do_not_depend_on_how_the_rows_are_split(job, tmp_path, seed):
    chance = np.random.default_rng(seed)
    slots, is_sampled, held = chance.integers(-1, 6, 60), chance.random(60) < 0.8, chance.integers(1, 9, 6)
    seen, expected = Counter(), []
    for slot, sampled in zip(slots, is_sampled, strict=True):
        rank = seen[slot] if sampled else 0
        seen[slot] += int(sampled)
        expected.append(rank if slot >= 0 and rank < held[slot] else NO_COPY)

    keys = np.where(slots >= 0, slots + 1, 0).astype("S16")
    ids = np.arange(60) * MAX_BRANCHES

    class Index(list):
        copies, digest = held, "index"

        def slots(self, keys):
            return np.array([int(key or 0) - 1 for key in keys])

        def copies_of(self, keys):
            return np.append(held, 0)[self.slots(keys)]

    overrides = {"source.data": questions("a" * 60), "output": {"path": tmp_path / "out", "part_rows": 8}}
    plan = make_plan(load_job(job, overrides=overrides), lambda source: None)

    def sampled_keys(rows):
        yield as_requests(ids[rows], np.where(is_sampled[rows], keys[rows], b""))

    cuts = [0, *sorted(chance.choice(range(1, 60), 9, replace=False)), 60]
    for start, stop in pairwise(cuts):
        if start == 0 or chance.random() < 0.5:  # another shard, or a resume
            claims = Claims(plan, 0, Count(Index(held)), sampled_keys)
        if chance.random() < 0.8:  # or else these rows are committed
            rows = range(start, stop)
            requests = as_requests(ids[rows], keys[rows])
            assert claims.copies(requests, is_sampled[rows]).tolist() == expected[start:stop]

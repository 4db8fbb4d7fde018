"""Jobs under a small budget. Bytes are counted by Python's and Arrow's allocators, not by the budget."""

import os
import time
import tracemalloc
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.dataset
import pyarrow.parquet as pq
import pytest

from omni_batch import job as runner
from omni_batch.backend.messages import Report, Result
from omni_batch.backend.protocol import BackendLost
from omni_batch.columns.table import Answer, Widths
from omni_batch.dry_run.sample import read_sample
from omni_batch.export.report.previews import previews
from omni_batch.io import budget
from omni_batch.io.folder import Folder
from omni_batch.plan import make_plan
from omni_batch.records import Media
from omni_batch.runner import stage, workers
from omni_batch.sources import reader
from tests.jobs import make_job

MB = 1 << 20
SMALL = {"lookahead_mb": 4, "window_mb": 8}
# The budget, and as much again for the batch being read and for items larger than their share.
MOST_BYTES = 2 * 12 * MB
WIDTH = 256


class Hoarder:
    """A worker that takes all it can get, and answers all at once when no more comes."""

    has_room, loaded, is_rendering, closed = True, True, False, False

    def __init__(self, bench, launch, run, log):
        self._bench, self._stage, self._works, self._quiet = bench, launch.settings.stage, [], 0
        self.widths = Widths(hidden=WIDTH)

    def submit(self, works):
        self._works += works
        self._quiet = 0

    def poll(self, timeout_s, expecting):
        self._bench.sample_arrow()
        time.sleep(0.001)
        self._quiet += 1
        if self._quiet < self._bench.patience:
            return []
        works, self._works = self._works, []
        self._bench.waves.append(len(works))
        if any(work.prompt.text.startswith("poison") for work in works):
            raise BackendLost("the engine died")
        return [Report([Result(work.request_id, self._samples(work.prompt)) for work in works])]

    def close(self):
        self.closed = True

    def _samples(self, prompt):
        sample = {"num_prompt_tokens": 1, "num_output_tokens": sum(len(m.content) for m in prompt.media)}
        shape = (self._bench.positions or len(prompt.text) // 4, WIDTH)
        sample["embeddings"] = {name: np.zeros(shape, np.float32) for name in self._stage.embeddings}
        if alternatives := self._stage.sampling.get("logprobs"):
            sample["logprobs"] = [
                {"token_id": token, "top": [{"token_id": n, "logprob": -n / 7} for n in range(alternatives)]}
                for token in range(self._stage.sampling["max_tokens"])
            ]
        count = self._stage.sampling.get("n", 1)
        return [Answer(**sample, generation=f"{prompt.text[:8]}/{number}") for number in range(count)]


class Bench:
    patience = 3  # polls
    positions = None  # of unpooled states, if not a quarter of the prompt's characters

    def __init__(self, root):
        self.root, self.budgets = root, []
        self.waves = []  # how many requests were in flight, each time that they were answered
        self._arrow_peak = 0

    def job(self, rows, run=SMALL, prompt=None, **settings):
        pq.write_table(
            pa.table(rows), self.root / "rows.parquet", row_group_size=1 if "huge" in rows else None
        )
        prompt = {"text": "{{ q }}", **(prompt or {})}
        return make_job(
            self.root,
            source={"path": str(self.root / "rows.parquet")},
            output={"part_rows": 100_000, **settings.pop("output", {})},
            run=run,
            prompt=prompt,
            **settings,
        )

    def files(self, sizes):
        for number, size in enumerate(sizes):
            (self.root / f"{number}.jpg").write_bytes(b"%d" % number)
            os.truncate(self.root / f"{number}.jpg", size)
        return [f"{number}.jpg" for number in range(len(sizes))]

    def run(self, job, *columns):
        runner.run_job(job)
        assert not any(account.held for each in self.budgets for account in vars(each).values())
        return pyarrow.dataset.dataset(f"{job.output.path}/data").to_table(columns=list(columns)).to_pydict()

    def peak(self, work, *arguments):
        before, self._arrow_peak = pa.total_allocated_bytes(), 0
        tracemalloc.start()
        try:
            self.result = work(*arguments)
            return tracemalloc.get_traced_memory()[1] + max(self._arrow_peak - before, 0)
        finally:
            tracemalloc.stop()

    def sample_arrow(self):
        self._arrow_peak = max(self._arrow_peak, pa.total_allocated_bytes())


@pytest.fixture
def bench(tmp_path, monkeypatch):
    bench, write_many = Bench(tmp_path), Folder.write_many

    def slow_write_many(folder, files):
        time.sleep(0.005)
        bench.sample_arrow()
        write_many(folder, files)

    def watched_budget(*arguments):
        bench.budgets.append(budget.Budget(*arguments))
        return bench.budgets[-1]

    monkeypatch.setattr(Folder, "write_many", slow_write_many)
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)
    monkeypatch.setattr(stage, "Budget", watched_budget)
    monkeypatch.setattr(workers, "Worker", partial(Hoarder, bench))
    monkeypatch.setattr(runner, "write_report", lambda *arguments: None)
    bench.run(make_job(tmp_path / "imports", prompt={"text": "{{ id }}"}))
    bench.waves.clear()
    return bench


def numbered(count, length=8):
    return [f"{number:08}".ljust(length) for number in range(count)]


@pytest.mark.parametrize("with_shared_file", [False, True])
def test_large_files_after_small_ones(bench, with_shared_file):
    sizes = [100] * 60 + [2 * MB] * 60
    names = bench.files(sizes)
    images = [[names[0], name] if with_shared_file else [name] for name in names]
    job = bench.job({"q": numbered(120), "image": images}, prompt={"images": "image"})
    assert bench.peak(bench.run, job, "num_output_tokens") < MOST_BYTES
    assert bench.result["num_output_tokens"] == [size + 100 * with_shared_file for size in sizes]


def test_large_files_in_reuse_a_dry_run_and_previews(bench):
    rows = {"q": numbered(60), "image": bench.files([2 * MB] * 60)}
    settings = {"prompt": {"images": "image"}, "sampling": {"temperature": 0}}
    first = bench.job(rows, **settings)
    bench.run(first)
    again = bench.job(
        rows, SMALL | {"reuse": first.output.path}, output={"path": str(bench.root / "again")}, **settings
    )
    bench.waves.clear()
    assert bench.peak(bench.run, again) < MOST_BYTES and not any(bench.waves)

    plan = make_plan(again, lambda source: None)
    assert bench.peak(read_sample, plan) < MOST_BYTES and bench.result.fetched
    assert bench.peak(previews, plan, [Media("image", location=name) for name in rows["image"]]) < MOST_BYTES


@pytest.mark.parametrize("format", ["parquet", "arrow"])
def test_unpooled_states_onto_a_slow_store_in_one_huge_part(bench, format):
    job = bench.job(
        {"q": numbered(300, 1000)}, embeddings={"states": {"pool": "none"}}, output={"format": format}
    )
    assert bench.peak(runner.run_job, job) < MOST_BYTES
    found = pyarrow.dataset.dataset(f"{job.output.path}/data", format=format).to_table()
    assert found["generation"].to_pylist() == [f"{text}/0" for text in numbered(300)]
    assert found["states"].nbytes > 3 * MOST_BYTES


def test_results_larger_than_expected_hold_back_the_requests_after_them(bench):
    bench.positions = 500
    bench.run(bench.job({"q": numbered(200, 250)}, embeddings={"states": {"pool": "none"}}))
    first_wave, *_, late_wave, _ = filter(None, bench.waves)
    assert late_wave * bench.positions * WIDTH * 4 <= 4 * MB < first_wave * bench.positions * WIDTH * 4


def test_logprobs_are_expected_at_their_size_as_python_objects(bench):
    job = bench.job({"q": numbered(120)}, sampling={"logprobs": 20, "max_tokens": 64})
    assert bench.peak(bench.run, job) < MOST_BYTES


def test_copies_of_a_duplicates_answer(bench):
    texts = [["a", "b", f"{number}"][number % 100 // 49] for number in range(3000)]
    job = bench.job({"q": texts}, sampling={"logprobs": 20, "max_tokens": 32, "temperature": 0, "n": 2})
    assert bench.peak(bench.run, job, "q", "generation", "sample") < MOST_BYTES
    rows = [(text, f"{text}/{sample}", sample) for text in texts for sample in range(2)]
    assert list(zip(*bench.result.values(), strict=True)) == rows


def test_huge_cells(bench, monkeypatch):
    monkeypatch.setattr(reader, "BATCH_BYTES", MB)
    job = bench.job({"q": numbered(60, MB), "huge": [True] * 60})
    assert bench.peak(runner.run_job, job) < MOST_BYTES
    assert bench.run(job, "generation")["generation"] == [f"{text}/0" for text in numbered(60)]
    assert bench.peak(read_sample, make_plan(job, lambda source: None)) < MOST_BYTES


def test_rows_larger_than_the_whole_budget_go_one_by_one_even_past_one_that_kills_workers(bench):
    names = bench.files([2 * MB] * 8)
    rows = {"q": ["poison".ljust(MB), *numbered(3, 3 * MB)], "image": [names[n::4] for n in range(4)]}
    run = {"lookahead_mb": 1, "window_mb": 1, "max_error_rate": 1}
    found = bench.run(bench.job(rows, run, prompt={"images": "image"}), "error_stage", "num_output_tokens")
    assert found == {"error_stage": ["engine", None, None, None], "num_output_tokens": [None, *[4 * MB] * 3]}
    assert max(bench.waves) == 1


@pytest.mark.parametrize("with_images", [False, True])
def test_an_ordinary_job_on_a_small_machine_has_thousands_in_flight(bench, monkeypatch, with_images):
    monkeypatch.setattr(budget, "granted_memory_bytes", lambda: 16 << 30)
    bench.patience = 500
    rows = {
        "q": numbered(2500, 2000),
        "image": bench.files([100_000] * 2500 if with_images else []) or [0] * 2500,
    }
    settings = {"sampling": {"max_tokens": 4096}, "prompt": {"images": "image"} if with_images else {}}
    bench.run(bench.job(rows, {}, **settings))
    assert max(bench.waves) == 2500

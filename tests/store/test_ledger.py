import errno
import os
import random
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from omni_batch.errors import RunError, Stopped
from omni_batch.io import folder
from omni_batch.io.budget import Budget
from omni_batch.store import spool
from omni_batch.store.ledger import INDEX, Progress
from omni_batch.store.parts import Parts
from tests.jobs import answers, expected, flush, output, pending, planned, segments, shards, work


def journal(plan, *batches, rows=range(24)):
    ledger = plan.ledger(0)
    with ledger.writer(rows) as writer:
        for batch in batches:
            writer.add(batch)
            flush(writer)
    return ledger


def test_parts_are_in_input_order_whatever_order_rows_came_in(tmp_path, storage):
    plan = planned(tmp_path, output=storage)
    work(plan, failing={3, 20}, samples=2)
    assert [name[5:30] for name in plan.folder.sizes("data")] == [
        f"{start:012}-{stop:012}" for start, stop in [(0, 10), (10, 20), (20, 24)]
    ]
    assert output(plan) == expected(24, {3, 20}, samples=2)
    ledger = plan.ledger(0)
    assert ledger.progress() == Progress(24, 2, 48, 22 * 7, 44 * 3, 10)
    assert ledger.progress(range(2, 13))[:3] == (11, 1, 22)
    assert work(plan) == [] and not segments(plan)


def test_rows_become_durable_without_being_asked(tmp_path, monkeypatch):
    plan, written = planned(tmp_path), threading.Event()
    write_many = plan.folder.write_many
    monkeypatch.setattr(plan.folder, "write_many", lambda files: (write_many(files), written.set()))
    with plan.ledger(0).writer(range(24)) as writer:
        writer.add(answers([5]))
        assert written.wait(60)
        assert plan.ledger(0).progress().rows == 1


def test_stopping_commits_the_rows_handed_over(tmp_path):
    ledger = planned(tmp_path).ledger(0)
    with pytest.raises(Stopped), ledger.writer(range(24)) as writer:
        writer.add(answers([1, 15]))
        raise Stopped
    assert set(range(24)) - set(pending(ledger, range(24))) == {1, 15}


def test_a_slow_seal_does_not_hold_up_the_journal(tmp_path, monkeypatch):
    plan, sealing, go_on = planned(tmp_path), threading.Event(), threading.Event()
    write = Parts.write
    monkeypatch.setattr(Parts, "write", lambda *args: (sealing.set(), go_on.wait(60), write(*args))[-1])
    with plan.ledger(0).writer(range(24)) as writer:
        writer.add(answers(range(10)))
        flush(writer)
        assert sealing.wait(60)
        writer.add(answers([12]))
        flush(writer)
        assert plan.ledger(0).progress().rows == 11 and not output(plan)
        go_on.set()
    assert output(plan) == expected(10)


def test_a_row_journalled_twice_keeps_one_whole_good_copy(tmp_path):
    plan = planned(tmp_path, rows=2)
    copies = [answers([0], {0}, 2), answers([0], (), 2, "a"), answers([0], (), 3, "b"), answers([0], {0}, 2)]
    journal(plan, *copies, answers([1]), rows=range(2))
    assert [row["generation"] for row in output(plan)] == ["a0.0", "a0.1", "1.0"]


def test_a_slow_part_keeps_few_segments(tmp_path):
    plan = planned(tmp_path, 200, output={"part_rows": 200})
    ledger = journal(plan, *(answers([index]) for index in range(150)), rows=range(200))
    assert len(segments(plan)) <= 32 and ledger.progress().rows == 150
    assert work(plan) == list(range(150, 200))
    assert output(plan) == expected(200)


def test_each_error_row_is_offered_once_to_a_writer(tmp_path):
    plan = planned(tmp_path)
    work(plan, failing={1, 2, 15})
    ledger = plan.ledger(0)
    with ledger.writer(range(24), retry_errors=True) as writer:
        assert pending(ledger, range(24), True) == [1, 2, 15]
        writer.add(answers([1, 15], failing={1, 15}))
        assert pending(ledger, range(24), True) == [2]
        writer.add(answers([2]))
        flush(writer)
        assert pending(ledger, range(24), True) == []
    assert output(plan) == expected(24, {1, 15})


def test_shards_retrying_one_part_together_lose_no_correction(tmp_path, storage):
    work(planned(tmp_path, output={**storage, "part_rows": 24}), failing=set(range(24)))

    def retry(rows):
        plan = planned(tmp_path, output=storage)
        with plan.lease(rows):
            return work(plan, rows, retry_errors=True)

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(retry, shards(24, 4))) == [list(rows) for rows in shards(24, 4)]
    plan = planned(tmp_path, output=storage)
    assert output(plan) == expected(24)
    assert plan.ledger(0).progress().errors == 0


@pytest.mark.parametrize("zombie_rows", [range(24), range(3, 14)])
def test_a_worker_wrongly_thought_dead_doubles_no_row(tmp_path, zombie_rows):
    plan = planned(tmp_path)
    with plan.ledger(0).writer(zombie_rows) as zombie:
        work(plan)
        zombie.add(answers(zombie_rows, tag="late"))
    assert output(plan) == expected(24) and not segments(plan)


def test_overlapping_parts_are_mended_without_computing(tmp_path):
    plan = planned(tmp_path, rows=10)
    work(plan, range(6))
    late = answers(range(4, 10)).drop_columns(INDEX)
    plan.store(0).parts.write(range(4, 10), late.schema, [late])
    assert not plan.ledger(0).is_complete()
    assert work(plan) == []
    assert output(plan) == expected(10) and not segments(plan)


def test_a_deleted_part_is_computed_again(tmp_path):
    plan = planned(tmp_path)
    work(plan, failing={11})
    sorted((tmp_path / "out/data").iterdir())[1].unlink()
    assert work(plan) == list(range(10, 20))
    assert output(plan) == expected(24) and plan.ledger(0).progress().errors == 0


def test_a_full_disk_stops_cleanly_and_the_job_resumes(tmp_path, monkeypatch):
    plan = planned(tmp_path)
    journal(plan, answers(range(7)))

    def no_space(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as full, pytest.raises(RunError, match="disk is full"):
        full.setattr(os, "fsync", no_space)
        work(plan)
    assert not output(plan) and not plan.folder.sizes(".omni_batch/tmp")
    assert work(plan) == list(range(7, 24))
    assert output(plan) == expected(24)


def test_an_outage_is_retried_and_then_stops_the_run(tmp_path, s3, monkeypatch):
    plan = planned(tmp_path, output=s3)
    monkeypatch.setattr(folder, "RETRY_DELAYS_S", (0, 0))
    pipe, failures = plan.folder._fs.pipe, [ConnectionError("reset by loopback/s3+secret")] * 5

    def unreliable(files):
        if failures:
            raise failures.pop()
        pipe(files)

    monkeypatch.setattr(plan.folder._fs, "pipe", unreliable)
    with pytest.raises(RunError, match=r"ConnectionError: reset by \*\*\*"):
        work(plan)
    assert work(plan) == list(range(24)) and not failures
    assert output(plan) == expected(24)


def test_an_earlier_stage_is_read_back_and_stays_out_of_data(tmp_path):
    plan = planned(tmp_path, stages=["draft", "judge"])
    ledger = plan.ledger(0)
    errors = pa.array(["bad" if index == 9 else None for index in range(24)])
    with ledger.writer(range(24)) as writer:
        table = pa.table(
            {INDEX: range(24), "draft_generation": list(map(str, range(24))), "draft_error": errors}
        )
        writer.add(table.take(list(range(23, -1, -1))))
    read = pa.concat_tables(ledger.read(range(8, 21), ["draft_generation"]))
    assert read.to_pydict() == {"draft_generation": list(map(str, range(8, 21)))}
    assert ledger.progress().errors == 1 and not output(plan)
    with pytest.raises(RunError, match="not yet in a part"):
        next(plan.ledger(1).read(range(24)))


@pytest.fixture
def no_memory(monkeypatch):
    """Every part is sealed by way of scratch files, a few rows at a time."""

    def budget(run):
        budget = Budget(run)
        budget.sealing.limit = 400
        return budget

    monkeypatch.setattr("omni_batch.store.ledger.Budget", budget)


@pytest.mark.parametrize("format", ["parquet", "arrow"])
@pytest.mark.usefixtures("no_memory")
def test_a_part_too_large_for_memory_is_sealed_and_retried_like_any_other(tmp_path, storage, format):
    plan = planned(tmp_path, output={**storage, "format": format, "part_rows": 20})
    failing = set(random.Random(0).sample(range(24), 9))
    work(plan, failing=failing, samples=3)
    assert output(plan) == expected(24, failing, samples=3)
    work(plan, samples=3, retry_errors=True)
    assert output(plan) == expected(24, samples=3) and not segments(plan)
    assert plan.ledger(0).progress()[:3] == (24, 0, 72)


@pytest.mark.usefixtures("no_memory")
def test_with_no_room_for_scratch_files_the_job_stops_and_loses_nothing(tmp_path, monkeypatch):
    plan = planned(tmp_path, rows=10)
    with monkeypatch.context() as full, pytest.raises(RunError, match=r"No space left.*TMPDIR"):
        full.setattr(spool.Spool, "_scratch", lambda self: "/dev/full")
        work(plan)
    assert work(plan) == [] and output(plan) == expected(10)


@pytest.mark.parametrize("format", ["parquet", "arrow"])
@pytest.mark.parametrize("fits", [True, False])
def test_awkward_kept_columns_survive_sealing_and_retrying(tmp_path, request, format, fits):
    if not fits:
        request.getfixturevalue("no_memory")
    plan = planned(tmp_path, rows=4, output={"format": format})

    def awkward(index, failing=()):
        columns = {
            "label": pa.array([f"label {index}"]).dictionary_encode(),
            "when": pa.array([index], pa.timestamp("s")),
            "view": pa.array([str(index)], pa.string_view()),
            "turns": pa.array([[{"text": str(index)}]], pa.large_list(pa.struct({"text": pa.string_view()}))),
            "nothing": pa.nulls(1),
            "tensor": pa.FixedShapeTensorArray.from_numpy_ndarray(np.full((1, 2, 2), index, np.float32)),
        }
        return pa.table({INDEX: [index], "error": answers([index], failing)["error"], **columns})

    journal(plan, *(awkward(index, {2}) for index in (3, 0, 2, 1)), rows=range(4))
    with plan.ledger(0).writer(range(4), retry_errors=True) as writer:
        writer.add(awkward(2))
    assert output(plan) == [awkward(index).drop_columns(INDEX).to_pylist()[0] for index in range(4)]


def test_a_large_part_is_ordered_in_bounded_slices(tmp_path, monkeypatch):
    monkeypatch.setattr(spool, "BATCH_BYTES", 10_000)
    plan = planned(tmp_path, 100, output={"part_rows": 100})
    blobs = [bytes([index]) * (9000 if index < 10 else 10) for index in range(100)]
    table = pa.table({INDEX: range(100), "blob": blobs, "error": pa.nulls(100, pa.string())})
    shuffled = table.take(np.random.default_rng(0).permutation(100))
    journal(plan, *(shuffled.slice(start, 20) for start in range(0, 100, 20)), rows=range(100))
    part = pq.ParquetFile(next((tmp_path / "out/data").iterdir()))
    assert part.read()["blob"].to_pylist() == blobs
    assert max(part.read_row_group(n).nbytes for n in range(part.num_row_groups)) <= 20_000


def test_a_tally_that_was_written_again_since_its_listing_is_read_whole(tmp_path, storage):
    plan = planned(tmp_path, rows=10, output=storage)
    work(plan, failing={2, 7})
    store = plan.store(0)
    (extent,) = store.extents(range(10))
    outcomes = store.outcomes(extent)

    store.parts.write_tally(extent.part, pa.Table.from_batches(outcomes.to_batches(1)), ())

    assert np.flatnonzero(store.missing(extent, retry_errors=True)).tolist() == [2, 7]

from dataclasses import replace
from itertools import pairwise

import pytest

from omni_batch.cluster import units as module
from omni_batch.cluster.units import Units
from omni_batch.config import ClusterConfig
from omni_batch.runner.open_units import Unit
from tests.jobs import planned, work

QUESTIONS = {"path": None, "data": [{"q": str(row % 10)} for row in range(40)]}


def taken(units, rows_per_s=0):
    units._survey.done.wait()
    return [unit.rows for unit in iter(lambda: units.take(rows_per_s), None)]


def test_units_cover_the_shard_and_count_only_missing_rows(tmp_path):
    plan = planned(tmp_path, 100)
    work(plan, range(15, 70))
    plan = replace(plan, job=plan.job.model_copy(update={"cluster": ClusterConfig(unit_rows=12)}))
    assert taken(Units(plan, 0, range(5, 100), 2)) == [
        range(5, 72),
        range(72, 84),
        range(84, 96),
        range(96, 100),
    ]


@pytest.fixture
def large(tmp_path, monkeypatch):
    monkeypatch.setattr(module, "engine_runs_on_cpu", lambda: False)
    return planned(tmp_path, 2_000_000, output={"part_rows": 50_000})


def test_units_last_minutes_and_shrink_towards_the_end(large):
    units = taken(Units(large, 0, range(2_000_000), 8), rows_per_s=100)
    assert all(before.stop == after.start for before, after in pairwise(units))
    assert (units[0].start, len(units[0]), units[-1].stop) == (0, 60_000, 2_000_000)
    assert module.FEWEST_GPU_ROWS <= min(map(len, units[:-1])) < 2 * module.FEWEST_GPU_ROWS


def test_a_short_job_is_one_equal_unit_for_each_replica(large):
    assert [len(unit) for unit in taken(Units(large, 0, range(8000), 8))] == [1000] * 8


def test_a_returned_unit_is_given_out_again_first(large):
    units = Units(large, 0, range(100_000), 8)
    units._survey.done.wait()
    units.put_back((first := units.take(0)).rows)
    assert units.take(0) == Unit(0, first.rows)


def test_a_unit_is_swept_only_after_those_that_took_its_rows(tmp_path):
    plan = planned(tmp_path, 40, prompt={"user": "{{ q }}"}, sampling={"temperature": 0}, source=QUESTIONS)
    plan = replace(plan, job=plan.job.model_copy(update={"cluster": ClusterConfig(unit_rows=20)}))
    units = Units(plan, 0, range(40), 2)
    units._survey.done.wait()
    first, second = units.take(0), units.take(0)
    assert [(unit.claim.leaders.tolist(), unit.claim.num_rows) for unit in (first, second)] == [
        ([0, 1, 2, 3, 4], 20),
        ([5, 6, 7, 8, 9], 20),
    ]
    assert units.take(0) is None and units
    units.end(second.rows)
    assert units.take(0) is None
    units.end(first.rows)
    assert units.take(0) == Unit(0, range(10, 40)) and not units

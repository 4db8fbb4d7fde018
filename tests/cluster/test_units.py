from dataclasses import replace
from itertools import pairwise

import pytest

from omni_batch.cluster import units as module
from omni_batch.cluster.units import Units
from omni_batch.config import ClusterConfig
from tests.jobs import planned, work


def taken(units, rows_per_s=0):
    return list(iter(lambda: units.take(rows_per_s), None))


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
    assert [len(unit) for unit in taken(Units(large, 0, range(100_000), 8))] == [12_500] * 8


def test_a_returned_unit_is_given_out_again_first(large):
    units = Units(large, 0, range(100_000), 8)
    units.put_back(first := units.take(0))
    assert units.take(0) == first

"""Rows that a writer is given from beyond its own range, and from many parts at once."""

import time

import pytest

from omni_batch.store import writer as writers
from tests.jobs import answers, expected, flush, output, pending, planned, segments, work


def test_they_are_journalled_and_left_for_their_holder_to_seal(tmp_path):
    plan = planned(tmp_path, 30)
    ledger = plan.ledger(0)
    with ledger.writer(range(5), stop=25) as writer:
        writer.add(answers([24, *range(20)]))
        with pytest.raises(ValueError, match="not all within"):
            writer.add(answers([25]))
    assert output(plan) == expected(5) and ledger.progress().rows == 21
    assert work(plan, range(5, 30)) == [20, 21, 22, 23, *range(25, 30)]
    assert output(plan) == expected(30) and not segments(plan)


def test_their_segments_are_merged_unless_another_holds_their_part(tmp_path, monkeypatch):
    monkeypatch.setattr(writers, "COMPACT_EVERY", 4)
    plan = planned(tmp_path, 30)
    with plan.lease(range(20, 30)), plan.ledger(0).writer(range(10), stop=30) as writer:
        for row in range(4):
            writer.add(answers([10 + row, 20 + row]))
            flush(writer)
    assert [int(name[:12]) for name in segments(plan)] == [10, 20, 21, 22, 23]
    assert pending(plan.ledger(0), range(10, 30)) == [*range(14, 20), *range(24, 30)]


def test_a_flush_into_many_parts_puts_off_the_next(tmp_path, monkeypatch):
    monkeypatch.setattr(writers, "FLUSH_INTERVAL_S", 0.01)
    monkeypatch.setattr(writers, "FILES_AN_INTERVAL", 0.001)
    plan = planned(tmp_path, 100)
    with plan.ledger(0).writer(range(100)) as writer:
        writer.add(answers(range(0, 100, 10)))
        flush(writer)
        writer.add(answers([1]))
        time.sleep(0.1)
        assert len(segments(plan)) == 10
    assert len(segments(plan)) == 11

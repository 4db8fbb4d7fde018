"""The feed on its own, between lists of prompts and a caller that commits at once."""

import threading
import time
from contextlib import closing, contextmanager
from types import SimpleNamespace

import pyarrow as pa
import pytest

from omni_batch.columns.table import Widths
from omni_batch.errors import RowError, RunError
from omni_batch.io.budget import Budget
from omni_batch.pipeline import feed as feeds
from omni_batch.pipeline.feed import Feed, Reading
from omni_batch.records import Media, Prompt
from omni_batch.store.ledger import INDEX
from tests.jobs import planned

SETTLE_S = 0.1


def inputs(rows, prompt=lambda row: Prompt(text=str(row)), read=None):
    for row in rows:
        if read is not None:
            read.append(row)
        yield pa.table({INDEX: [row]}), [prompt(row)]


@contextmanager
def feeding(root, readings, **run):
    plan = planned(root, run=run, sampling={"temperature": 0})
    budget = Budget(plan.job.run)
    with closing(Feed(plan, 0, readings, budget)) as feed:
        yield feed, budget


def take(feed, most_rows=None):
    """The requests by their rows."""
    taken, deadline = {}, time.monotonic() + 60
    while not feed.exhausted and (most_rows is None or len(taken) < most_rows):
        assert time.monotonic() < deadline
        requests = feed.get(Widths(), True) or []
        taken |= {each.carried[INDEX][at].as_py(): each for each in requests for at in each.positions}
        feed.admission.release([(request, None) for request in requests])
        time.sleep(0 if requests else 0.001)
    return taken


@pytest.mark.parametrize("lookahead_rows", [1, 7, 1000])
def test_every_row_comes_with_its_prompt_and_the_budget_is_given_back(tmp_path, lookahead_rows):
    def prompt(row):
        return Prompt(text=str(row % 5))

    readings = [Reading(inputs(rows, prompt)) for rows in (range(20), range(0), range(20, 30))]
    with feeding(tmp_path, readings, lookahead_rows=lookahead_rows) as (feed, budget):
        taken = take(feed)
    assert {row: request.prompt for row, request in taken.items()} == {row: prompt(row) for row in range(30)}
    assert len(set(taken.values())) == {1: 30, 7: 23, 1000: 10}[lookahead_rows]
    assert not any(account.held for account in vars(budget).values())


def test_files_are_fetched_and_a_missing_one_fails_only_its_row(tmp_path):
    for name in ("0", "2"):
        (tmp_path / name).write_text("the same")

    def prompt(row):
        return Prompt(text="?", media=(Media("image", location=str(row)),))

    with feeding(tmp_path, [Reading(inputs(range(3), prompt))]) as (feed, _):
        taken = take(feed)
    assert isinstance(taken[1].prompt, RowError)
    assert taken[0].prompt.media[0].content == b"the same" and taken[0].digest == taken[2].digest


def test_a_failure_to_read_reaches_the_caller(tmp_path):
    def prompt(row):
        raise RunError("the source is gone")

    with (
        feeding(tmp_path, [Reading(inputs([0], prompt))]) as (feed, _),
        pytest.raises(RunError, match="gone"),
    ):
        take(feed)


def test_reading_stops_when_nothing_is_taken_and_ends_with_the_feed(tmp_path):
    read, before = [], set(threading.enumerate())
    with feeding(tmp_path, [Reading(inputs(range(10**6), read=read))], lookahead_rows=2):
        while len(read) != (time.sleep(SETTLE_S) or len(read)) or not read:
            pass
    for thread in set(threading.enumerate()) - before:
        thread.join(30)
        assert not thread.is_alive()
    assert len(read) < 200


def test_the_next_range_is_taken_once_the_last_is_nearly_sent(tmp_path):
    begun = []

    def readings():
        for start in (0, 640):
            begun.append(start)
            yield Reading(inputs(range(start, start + 640)))

    with feeding(tmp_path, readings()) as (feed, _):
        take(feed, 512)
        time.sleep(SETTLE_S)
        assert begun == [0]
        take(feed, 64)
        while begun == [0]:
            time.sleep(0.001)
        assert len(take(feed)) == 64 + 640


@pytest.mark.parametrize("first_block_s", [0, 0.001, 10])
def test_reading_waits_for_the_survey_until_work_is_asked_for(tmp_path, monkeypatch, first_block_s):
    monkeypatch.setattr(feeds, "FIRST_BLOCK_S", first_block_s)
    read, survey = [], SimpleNamespace(done=threading.Event(), has_had_head_start=True)
    with feeding(tmp_path, [Reading(inputs(range(300), read=read), survey)]) as (feed, _):
        time.sleep(SETTLE_S)
        assert not read
        assert len(take(feed)) == 300

"""The main read, with each row's followers beside it."""

from collections.abc import Iterable, Iterator

import numpy as np
import pyarrow as pa

from omni_batch.pipeline.keys import with_shared
from omni_batch.pipeline.read import ERROR, StageReader
from omni_batch.pipeline.survey import LEADER, Claim, Survey
from omni_batch.sources.reader import BATCH_BYTES
from omni_batch.store.tables import indices


def surveyed_tables(
    reader: StageReader, rows: range, pending: Iterable[np.ndarray], survey: Survey
) -> Iterator[pa.Table]:
    """Every pending row once, with what the survey has found by then."""
    for table in reader.tables(rows, map(survey.untaken, pending)):
        index = left = indices(table)
        # A row that cannot be read has no cells to give.
        if table[ERROR].null_count < len(table):
            failed = survey.untaken(index[table[ERROR].is_valid().to_numpy()])
            survey.take(failed)  # the survey may have read it, and would give it as a follower
            yield from _with_followers(reader, table, Claim(failed))
            left = np.setdiff1d(index, failed)
        while len(left := survey.untaken(left)):
            claim = survey.claim(left)
            yield from _with_followers(reader, table, claim)
            left = left[left > claim.leaders[-1]]


def claimed_tables(reader: StageReader, rows: range, claim: Claim) -> Iterator[pa.Table]:
    """The rows of a claim that another process made."""
    led_by = claim.followers[LEADER].to_numpy() if claim.followers else claim.leaders[:0]
    for table in reader.tables(rows, [claim.leaders]):
        index = indices(table)
        start, stop = np.searchsorted(led_by, [index[0], index[-1] + 1])
        followers = claim.followers.slice(start, stop - start) if claim.followers else None
        if followers and table[ERROR].null_count < len(table):  # a later sweep reads their own cells
            followers = followers.filter(
                np.isin(led_by[start:stop], index[table[ERROR].is_null().to_numpy()])
            )
        yield from _with_followers(reader, table, Claim(index, followers))


def _with_followers(reader: StageReader, table: pa.Table, claim: Claim) -> Iterator[pa.Table]:
    """In tables of bounded size, since each follower gets a copy of its leader's cells."""
    if not len(claim.leaders):
        return
    if len(claim.leaders) < len(table):
        table = table.take(np.searchsorted(indices(table), claim.leaders))
    if not claim.followers:
        yield table
        return
    most_bytes = min(BATCH_BYTES, (reader.plan.job.run.lookahead_mb << 20) // 4)
    places = np.searchsorted(claim.leaders, claim.followers[LEADER].to_numpy())
    yield from _halves(table, claim.followers, places, most_bytes)


def _halves(
    leaders: pa.Table, followers: pa.Table, places: np.ndarray, most_bytes: int
) -> Iterator[pa.Table]:
    """Cut between groups where that is enough, so that a block does not end in the middle of one."""
    copies = 1 + np.bincount(places, minlength=len(leaders)).max()
    size = sum(each.nbytes for each in leaders.columns if not pa.types.is_dictionary(each.type))
    if size * copies <= most_bytes or not len(places):
        yield pa.concat_tables([leaders, with_shared(followers, leaders, places)])
    elif len(leaders) > 1:
        half = len(leaders) // 2
        cut = int(np.searchsorted(places, half))
        yield from _halves(leaders[:half], followers[:cut], places[:cut], most_bytes)
        yield from _halves(leaders[half:], followers[cut:], places[cut:] - half, most_bytes)
    else:
        step = max(BATCH_BYTES // size, 1)
        for start in range(0, len(places), step):
            filled = with_shared(followers[start : start + step], leaders, places[start : start + step])
            yield filled if start else pa.concat_tables([leaders, filled])

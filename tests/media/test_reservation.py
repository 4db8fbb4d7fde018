import random
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace

import fsspec
import pytest
from fsspec.implementations.memory import MemoryFileSystem

from omni_batch.config import Limits
from omni_batch.errors import RowError
from omni_batch.io.budget import Account
from omni_batch.media.fetch import Fetcher
from omni_batch.media.reservation import BoundedFetcher, NoRoom, Reservation, reserve
from omni_batch.records import Media
from tests.io.watched import WatchedAccount


@pytest.mark.parametrize("seed", range(30))
def test_every_row_gets_its_media_within_the_limit_or_alone(seed):
    rng = random.Random(seed)
    sizes = [rng.choice([0, 3, 40, 300]) for _ in range(30)]
    batches = [
        [{"wanted": rng.sample(range(30), rng.randint(0, 3))} for _ in range(rng.randint(1, 8))]
        for _ in range(20)
    ]
    account = Account(rng.choice([1, 100, 1000]))

    def fetch(media):
        size = sizes[int(media.location)]
        for so_far in range(0, size, 7) if seed % 2 else ():  # a download of unknown length
            reserve(so_far)
        reserve(size)
        return replace(media, content=bytes(size))

    def fill(row, fetch):
        row["found"] = [fetch(Media("image", location=str(number))) for number in row["wanted"]]

    def consume(batch):
        done = []
        for rows, size in fetcher.complete(list(batch), fill):
            found = {id(media): len(media.content) for row in rows for media in row["found"]}
            assert sum(found.values()) == size <= account.held
            assert account.held <= account.limit or account.held == size
            assert size <= max(account.limit, *(sum(sizes[n] for n in row["wanted"]) for row in rows))
            done += rows
            account.release(size)
        return done

    fetcher = BoundedFetcher(fetch, account)
    with ThreadPoolExecutor(8) as pool, closing(account):
        assert list(pool.map(consume, batches, timeout=20)) == batches
    assert account.held == 0
    for row in (row for batch in batches for row in batch):
        assert [len(media.content) for media in row["found"]] == [sizes[number] for number in row["wanted"]]


@pytest.mark.parametrize("place", ["file", "url", "object"])
def test_an_item_with_no_room_is_not_read_and_is_no_error(tmp_path, serve, monkeypatch, place):
    content = random.Random(0).randbytes(6 << 20)
    (tmp_path / "a").write_bytes(content)
    monkeypatch.setattr(MemoryFileSystem, "store", {})
    fsspec.filesystem("memory").pipe_file("/data/a", content)
    root = {"file": str(tmp_path), "url": serve({"/a": content}).url, "object": "memory://data"}[place]
    fetch, media = Fetcher(root, False, (), Limits(), {}).fetch, Media("image", location="a")
    account = WatchedAccount(5 << 20)

    account.take(1)
    with pytest.raises(NoRoom) as refusal:
        Reservation(fetch, account).fetch(media)
    assert refusal.value.size == len(content) and account.peak <= account.limit

    account.release(account.held)
    assert BoundedFetcher(fetch, account).digested(media) == replace(fetch(media), content=None)
    assert account.held == 0


def test_an_item_that_fails_gives_its_room_back():
    def fetch(media):
        reserve(5)
        raise RowError("read", "gone")

    account = WatchedAccount(10)
    with pytest.raises(RowError):
        BoundedFetcher(fetch, account).digested(Media("image", location="a"))
    assert (account.held, account.peak) == (0, 5)

import queue
import random
import threading
import time
from concurrent.futures import CancelledError, ThreadPoolExecutor

import pytest

from omni_batch.config import RunConfig
from omni_batch.io.budget import Account, Budget
from tests.io.watched import WatchedAccount


def wait_until_queued(account, count):
    while len(account._queue) < count:
        time.sleep(0.001)


@pytest.mark.parametrize("seed", range(40))
def test_a_pipeline_always_finishes_and_holds_its_limit_or_one_item(seed):
    rng = random.Random(seed)
    accounts = []
    for _ in range(rng.randint(1, 4)):
        accounts.insert(0, WatchedAccount(rng.randint(1, 100), then=accounts[0] if accounts else None))
    largest = rng.choice([5, 60, 500])
    items = [[rng.randint(0, largest) for _ in accounts] for _ in range(60)]
    queues = [queue.SimpleQueue() for _ in range(len(accounts) + 1)]

    def step(number):
        """An item leaves one account only once it is in the next."""
        while (sizes := queues[number].get()) is not None:
            accounts[number].take(sizes[number])
            if number:
                accounts[number - 1].release(sizes[number - 1])
            queues[number + 1].put(sizes)

    numbers = [number for number in range(len(accounts)) for _ in range(rng.randint(1, 3))]
    for number in numbers:
        threading.Thread(target=step, args=[number], daemon=True).start()
    for sizes in items:
        queues[0].put(sizes)
    for _ in items:
        accounts[-1].release(queues[-1].get(timeout=60)[-1])
    for number in numbers:
        queues[number].put(None)

    for number, account in enumerate(accounts):
        assert account.held == 0
        assert account.peak <= max(account.limit, *(sizes[number] for sizes in items))


def test_small_items_do_not_overtake_a_large_one_for_ever():
    account = Account(10)
    account.take(1)
    with ThreadPoolExecutor(2) as pool:
        large = pool.submit(account.take, 50)
        wait_until_queued(account, 1)
        small = pool.submit(account.take, 1)
        wait_until_queued(account, 2)
        account.release(1)
        large.result(60)
        assert account.held == 50 and not small.done()
        account.release(50)


def test_a_step_past_its_limit_holds_back_earlier_steps_only():
    last = Account(10)
    middle = Account(10, then=last)
    first = Account(10, then=middle)
    for account, size in ((first, 1), (middle, 27), (last, 1)):
        account.take(size)
    assert not first.try_take(2) and first.try_take(1) and last.try_take(9)
    assert first.try_take(100, own=2)


def test_closing_ends_the_waiting():
    account = Account(1)
    account.take(1)
    with ThreadPoolExecutor(1) as pool, pytest.raises(CancelledError):
        waiting = pool.submit(account.take, 1)
        wait_until_queued(account, 1)
        account.close()
        waiting.result(60)


def test_the_shares_add_up_to_the_two_keys():
    accounts = list(vars(Budget(RunConfig(lookahead_mb=3, window_mb=8))).values())
    assert sum(account.limit for account in accounts) == 11 << 20

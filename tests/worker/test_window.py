import queue
import threading
from types import SimpleNamespace

import pytest

from omni_batch.worker import window as module
from omni_batch.worker.window import Window

FOREVER_S = 600


def request(request_id, samples=1, **media_bytes):
    return SimpleNamespace(request_id=request_id, num_bytes=1, samples=samples, media_bytes=media_bytes)


def fed(max_rows, gathering_s, max_bytes=1 << 30):
    """A window, and a function that hands it requests as a render process does."""
    window, rendered = Window(max_rows, max_bytes, gathering_s, 100), queue.SimpleQueue()
    window.fill_from([SimpleNamespace(receive=rendered.get)], SimpleNamespace(receive=queue.Queue().get))
    return window, lambda *rows: rendered.put([request(each) if type(each) is int else each for each in rows])


def taken(window):
    window.wait(FOREVER_S)
    return [request.request_id for request in window.take()]


def test_requests_gather_until_the_window_is_full(monkeypatch):
    monkeypatch.setattr(module, "QUIET_S", FOREVER_S)
    window, send = fed(max_rows=3, gathering_s=FOREVER_S)
    send(0)
    threading.Timer(0.1, send, (1, 2, 3, 4, 5)).start()
    assert taken(window) == [0, 1, 2]
    window.release([0, 1, 2])
    assert taken(window) == [3, 4, 5]


@pytest.mark.parametrize(("quiet_s", "gathering_s"), [(0.01, FOREVER_S), (FOREVER_S, 0.01), (FOREVER_S, 0)])
def test_a_lone_request_is_not_kept_waiting_for_company(monkeypatch, quiet_s, gathering_s):
    monkeypatch.setattr(module, "QUIET_S", quiet_s)
    window, send = fed(max_rows=3, gathering_s=gathering_s)
    send(7)
    assert taken(window) == [7]


def test_a_shared_item_counts_once_until_its_last_row_leaves(monkeypatch):
    monkeypatch.setattr(module, "QUIET_S", FOREVER_S)
    window, send = fed(max_rows=99, gathering_s=FOREVER_S, max_bytes=200)
    send(*(request(row, samples=2, cat=100) for row in range(5)), request(5, dog=100), request(6, huge=101))
    assert taken(window) == [0, 1, 2, 3, 4, 5]
    window.release([0, 1, 2, 3])
    assert window.take() == []
    window.release([4])
    assert taken(window) == [6]

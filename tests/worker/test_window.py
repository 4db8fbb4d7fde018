import queue
import threading
from types import SimpleNamespace

import pytest

from omni_batch.worker import window as module
from omni_batch.worker.window import Window

FOREVER_S = 600


def fed(max_rows, gathering_s):
    """A window, and a function that hands it requests as a render process does."""
    window, rendered = Window(max_rows, 1 << 30, gathering_s), queue.SimpleQueue()
    window.fill_from([SimpleNamespace(receive=rendered.get)], SimpleNamespace(receive=queue.Queue().get))
    return window, lambda *ids: rendered.put([SimpleNamespace(task_id=each, num_bytes=1) for each in ids])


def taken(window):
    window.wait(FOREVER_S)
    return [request.task_id for request in window.take()]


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

"""Running users' functions on the main thread, on behalf of the thread that reads the rows.

Only there can a signal interrupt C code that holds the GIL, such as a regex match.
"""

import queue
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager

Step = Callable[[], bool]  # does a little work, and says whether any is left

_waiting: queue.Queue[tuple[Step, Future[None]]] = queue.Queue()
_accepting = threading.Lock()
_is_served = False


def run_on_main_thread(step: Step) -> bool:
    """Wait until the main thread has taken all the steps. False if it is not `serving`."""
    done: Future[None] = Future()
    with _accepting:
        if not _is_served:
            return False
        _waiting.put((step, done))
    done.result()
    return True


@contextmanager
def serving() -> Iterator[Step]:
    """Yields a function for the main loop to poll. Each call runs one step of the queued work."""
    global _is_served
    if threading.current_thread() is not threading.main_thread():
        yield lambda: False
        return
    _is_served = True
    try:
        yield _take_a_step
    finally:
        with _accepting:
            _is_served = False
        while not _waiting.empty():
            _waiting.get()[1].cancel()


def _take_a_step() -> bool:
    if _waiting.empty():
        return False
    step, done = _waiting.queue[0]
    if not step():
        _waiting.get()
        done.set_result(None)
    return True

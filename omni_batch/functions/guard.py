"""Per-row fault isolation: an exception or a hang becomes that row's error.

Nothing is timed row by row. A timer looks at the count of finished rows, ten times in each timeout.
"""

import ctypes
import math
import signal
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import Any

from omni_batch.errors import ErrorStage, RowError
from omni_batch.functions.main_thread import run_on_main_thread

_CHECKS = 10
_STEP_S = 0.05  # of work on the main thread, between its turns at feeding the engine
_YEAR_S = 3e7  # timers refuse an infinite wait
_MAX_MESSAGE_CHARS = 2000


class _Stalled(BaseException):
    """Not an Exception, so that the user's own retry loop does not swallow it."""


def each_row[Item, T](
    call: Callable[[Item], T],
    items: Sequence[Item],
    timeout_s: float,
    stage: ErrorStage,
    what: str,
    needs_signals: bool = False,
) -> list[T | RowError]:
    """What `call` returns for each item, or the error in its place. `what` names `call` in messages.

    With `needs_signals`, the calls run on the main thread if that is `serving`.
    """

    def outcome(item: Item) -> T | RowError:
        try:
            return call(item)
        except RowError as error:
            return row_error(error.stage, error.message)  # a new error has no traceback to hold the table
        except Exception as error:
            return row_error(stage, f"{what}: {type(error).__name__}: {error}")

    results: list[T | RowError] = []

    def step(seconds: float = _STEP_S) -> bool:
        deadline, first = time.monotonic() + seconds, len(results)
        begun: list[int] = []

        def due() -> Iterator[Item]:
            for index in range(first, len(items)):
                begun.append(index)
                yield items[index]
                if time.monotonic() > deadline:
                    return

        is_main = threading.current_thread() is threading.main_thread()
        collect = _collect_here if is_main else _collect_in_thread
        results.extend(collect(map(outcome, due()), min(timeout_s, _YEAR_S) / _CHECKS))
        if len(results) - first < len(begun):
            results.append(RowError(stage, f"{what}: not done within run.stall_timeout_s ({timeout_s:g})."))
        return len(results) < len(items)

    if needs_signals and items and threading.current_thread() is not threading.main_thread():
        run_on_main_thread(step)
    while len(results) < len(items):
        step(math.inf)
    return results


def row_error(stage: ErrorStage, message: str) -> RowError:
    """With a message that can be stored: JSON can hold text that UTF-8 cannot."""
    return RowError(stage, message[:_MAX_MESSAGE_CHARS].encode(errors="backslashreplace").decode())


def _stall_check(done: list[Any]) -> Callable[[], bool]:
    """Whether `done` has not grown in `_CHECKS` calls. Unlike a clock, this ignores suspensions."""
    count, idle = -1, 0

    def is_stalled() -> bool:
        nonlocal count, idle
        count, idle = len(done), idle + 1 if len(done) == count else 0
        return idle >= _CHECKS

    return is_stalled


def _collect_here[T](outcomes: Iterator[T], interval_s: float) -> list[T]:
    """The outcomes before the first that hangs. A signal interrupts sleeps, loops and regexes alike.

    The work stays on the main thread, which graders that use SIGALRM need.
    """
    done: list[T] = []
    is_stalled = _stall_check(done)

    def on_alarm(*_: object) -> None:
        if is_stalled():
            raise _Stalled

    handler = signal.signal(signal.SIGALRM, on_alarm)
    timer = signal.setitimer(signal.ITIMER_REAL, interval_s, interval_s)
    try:
        with suppress(_Stalled):
            done.extend(outcomes)
    finally:
        signal.setitimer(signal.ITIMER_REAL, *timer)
        signal.signal(signal.SIGALRM, handler or signal.SIG_DFL)
    return done


def _collect_in_thread[T](outcomes: Iterator[T], interval_s: float) -> list[T]:
    """As `_collect_here`. No signal reaches other threads, so one that stalls is left behind."""
    done: list[T] = []
    raised: list[BaseException] = []
    is_abandoned = False

    def work() -> None:
        try:
            for outcome in outcomes:
                if is_abandoned:
                    return
                done.append(outcome)
        except BaseException as error:
            raised.append(error)

    thread = threading.Thread(target=work, name="rows", daemon=True)
    thread.start()
    is_stalled = _stall_check(done)
    while thread.is_alive():
        if is_stalled():
            is_abandoned, finished = True, done.copy()
            # This ends a busy loop at once, and a sleep when it wakes.
            ctypes.pythonapi.PyThreadState_SetAsyncExc(
                ctypes.c_ulong(thread.ident or 0), ctypes.py_object(_Stalled)
            )
            return finished
        thread.join(interval_s)
    if raised:
        raise raised[0]
    return done

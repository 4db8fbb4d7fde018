"""Turn the signals that ask a job to stop into an exception, so that `finally` blocks commit its work."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from omni_batch.errors import Stopped

# SIGUSR1 is how Slurm announces a time limit or a preemption.
STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1)


class Interrupt(BaseException):
    """Not an Exception, so that no library's retry loop can swallow it."""


@contextmanager
def stoppable() -> Iterator[None]:
    """Raises `Stopped`. Off the main thread it does nothing, since Python delivers signals only there."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return

    def interrupt(number: int, _: object) -> None:
        for each in STOP_SIGNALS:  # a second signal must not cut the commit short
            signal.signal(each, lambda *_: None)
        raise Interrupt(signal.Signals(number).name)

    previous = {number: signal.signal(number, interrupt) for number in STOP_SIGNALS}
    try:
        yield
    except Interrupt as name:
        raise Stopped(f"stopped by {name}; the same command resumes the job") from None
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)

"""Retrying after a transient failure."""

from collections.abc import Callable, Sequence

import tenacity


def attempts(delays_s: Sequence[float], may_pass: Callable[[Exception], bool]) -> tenacity.Retrying:
    """Call it with an action, or iterate over it. It waits each delay in turn, then raises the last error."""
    return tenacity.Retrying(
        retry=tenacity.retry_if_exception(lambda error: isinstance(error, Exception) and may_pass(error)),
        stop=tenacity.stop_after_attempt(len(delays_s) + 1),
        wait=tenacity.wait_chain(*map(tenacity.wait_fixed, delays_s or [0])),
        reraise=True,
    )

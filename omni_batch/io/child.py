"""Child processes that run one of our modules."""

import os
import signal
import socket
import subprocess
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from omni_batch.io.channel import Channel


def module_command(module: str, *arguments: object) -> list[str]:
    return [sys.executable, "-u", "-P", "-m", module, *map(str, arguments)]


def with_our_path(environment: Mapping[str, str]) -> dict[str, str]:
    """Pass on `sys.path`, so that the child finds the user's modules, such as a logits processor."""
    return {**environment, "PYTHONPATH": os.pathsep.join(sys.path)}


def start_child(
    module: str, arguments: Sequence[str], channels: int, environment: Mapping[str, str], **options: Any
) -> tuple[subprocess.Popen[Any], list[Channel]]:
    """Start it in a new session. The channels' file descriptors are appended to its arguments."""
    ours, theirs = zip(*(socket.socketpair() for _ in range(channels)), strict=True)
    descriptors = [end.fileno() for end in theirs]
    process = subprocess.Popen(
        module_command(module, *arguments, *descriptors),
        env=with_our_path(environment),
        pass_fds=descriptors,
        stdin=subprocess.DEVNULL,
        start_new_session=True,
        **options,
    )
    for end in theirs:
        end.close()
    return process, list(map(Channel, ours))


def wait_briefly(process: subprocess.Popen[Any], seconds: float = 1) -> None:
    """A process that is stuck in the kernel must not hold up its parent."""
    with suppress(subprocess.TimeoutExpired):
        process.wait(seconds)


def fatal_signal(process: subprocess.Popen[Any]) -> str | None:
    """The name of the signal that killed the process, if any."""
    wait_briefly(process)
    return signal.Signals(-status).name if (status := process.returncode or 0) < 0 else None

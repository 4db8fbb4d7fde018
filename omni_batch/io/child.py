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
    """The child imports what this process can, such as a logits processor beside the user's script."""
    return {**environment, "PYTHONPATH": os.pathsep.join(sys.path)}


def start_child(
    module: str, arguments: Sequence[str], channels: int, environment: Mapping[str, str], **options: Any
) -> tuple[subprocess.Popen[Any], list[Channel]]:
    """In a session of its own. Its last arguments are the descriptors of its ends of the channels."""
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
    """The name of the signal that has just ended it, if one has."""
    wait_briefly(process)
    return signal.Signals(-status).name if (status := process.returncode or 0) < 0 else None

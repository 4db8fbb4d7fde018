"""Processes forked from one that has imported vLLM, which takes 7 s of each engine's start.

Jobs run as a command, and replicas, start their workers as users do.
"""

import multiprocessing
import os
import runpy
import socket
import sys
import tempfile

from omni_batch.io.channel import Channel

FORKS = multiprocessing.get_context("forkserver")
_COMMANDS = ("cli.main", "cli.serve", "cli.run_batch", "launchers.run_batch")
FORKS.set_forkserver_preload(
    ["omni_batch.engine.engine", "vllm.v1.worker.cpu_worker", *(f"vllm.entrypoints.{n}" for n in _COMMANDS)]
)


class _Child(FORKS.Process):
    """With as much of `Popen` as a `Worker` uses."""

    returncode = FORKS.Process.exitcode

    def poll(self):
        return self.exitcode

    def wait(self, timeout):
        self.join(timeout)


def inspect_models_here():
    """vLLM inspects each new architecture in a further process, which imports it all again."""
    from vllm.model_executor.models import registry

    registry._run_in_subprocess = lambda inspect: inspect()


def start_child(module, arguments, channels, environment, **_):
    """In place of `omni_batch.io.child.start_child`, for a child whose output is read."""
    (log, *ours), theirs = zip(*(socket.socketpair() for _ in range(1 + channels)), strict=True)
    child = _Child(target=_run, args=(module, arguments, theirs, dict(environment)))
    child.start()
    with log:
        child.stdout = log.makefile(errors="replace")
    for end in theirs:
        end.close()
    return child, list(map(Channel, ours))


def _run(module, arguments, sockets, environment):
    os.setsid()
    log, *descriptors = (end.detach() for end in sockets)
    for stream in (sys.stdout, sys.stderr):
        os.dup2(log, stream.fileno())
        stream.reconfigure(line_buffering=True)
    os.environ.clear()
    os.environ.update(environment)
    if module == "omni_batch.worker":  # the watched worker spawns its engine, as the product does
        os.environ["VLLM_WORKER_MULTIPROC_METHOD"] = "fork"
    inspect_models_here()
    tempfile.tempdir = None
    sys.argv[1:] = map(str, [*arguments, *descriptors])
    runpy.run_module(module, run_name="__main__", alter_sys=True)

"""Inside the worker: check the job, fork the render processes, load the engine, keep it full."""

import gc
import multiprocessing
import os
import signal
import socket
import sys
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial
from typing import Any, NoReturn

from omni_batch.backend.messages import Launch, Report, Result, StageSettings
from omni_batch.errors import JobError, RowError, RunError
from omni_batch.io.channel import Channel
from omni_batch.media.allowance import Allowance
from omni_batch.signals import STOP_SIGNALS
from omni_batch.worker.cleanup import end_group
from omni_batch.worker.environment import decoding_allowance, gathering_s
from omni_batch.worker.turns import turn_to_load
from omni_batch.worker.window import Window

REPORT_INTERVAL_S = 0.25
# Between garbage collections. At Python's 700, every request in flight is walked many times over.
YOUNG_OBJECTS = 50_000


def main(load_engine: Callable[..., Any] | None = None) -> NoReturn:
    """Arguments: a scratch folder, then descriptors of the lifeline, control and render sockets."""
    scratch, lifeline, *descriptors = sys.argv[1:]
    # A scheduler signals every process of a job. Only the runner decides how to stop.
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    control, *inboxes = (Channel(socket.socket(fileno=int(fd))) for fd in descriptors)
    _fork(partial(_guard, int(lifeline), scratch), closing=[control, *inboxes])
    # A Unix socket's path may have 107 characters, and this name of the folder is short whatever TMPDIR is.
    os.environ.setdefault("VLLM_RPC_BASE_PATH", f"/proc/{os.getpid()}/fd/{os.open(scratch, os.O_RDONLY)}")
    try:
        _serve(control, inboxes, load_engine)
    except (JobError, RunError) as error:
        traceback.print_exc()
        control.send(error)
    except BaseException:
        traceback.print_exc()
    os._exit(1)


def _guard(lifeline: int, scratch: str) -> None:
    """End the whole process group once the runner is gone, however it went and whatever else is frozen."""
    os.read(lifeline, 1)
    end_group(os.getpgrp(), scratch)


def _fork(work: Callable[[], None], closing: list[Channel]) -> None:
    if os.fork():
        return
    try:
        for channel in closing:
            channel.close()
        work()
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(1)


def _serve(control: Channel, inboxes: list[Channel], load_engine: Callable[..., Any] | None) -> None:
    launch: Launch = control.receive()
    # Importing vLLM makes millions of objects that live for good, so collecting among them is wasted time.
    gc.disable()
    from omni_batch.engine.checks import checked_renderer, checked_widths
    from omni_batch.engine.engine import Engine
    from omni_batch.engine.media_cache import size_media_cache
    from omni_batch.engine.render import load_processor

    renderer = checked_renderer(launch)
    control.send(checked_widths(renderer, launch.settings))
    load_processor(renderer)
    gc.freeze()
    gc.set_threshold(YOUNG_OBJECTS)
    gc.enable()

    outboxes = _fork_renderers(renderer, launch, inboxes, control)

    cache_bytes = size_media_cache(renderer.config, launch.engine.arguments, launch.window_bytes)
    # Twice what can run, so that the scheduler always has a request to put in a freed place.
    max_rows = 2 * renderer.config.scheduler_config.max_num_seqs
    window = Window(max_rows, launch.window_bytes, gathering_s(), cache_bytes)
    window.fill_from(outboxes, control)
    with turn_to_load(renderer.config):
        engine = (load_engine or Engine)(launch, renderer)
    for outbox in outboxes:
        with suppress(OSError):  # the runner sees that death too
            outbox.send(renderer.model_config.max_model_len)
    threading.Thread(target=_die_with, args=(multiprocessing.active_children(),), daemon=True).start()
    control.send(Report([]))

    while True:
        started, waited_s = time.monotonic(), 0.0
        while time.monotonic() - started < REPORT_INTERVAL_S:
            if not engine.busy:
                waited_s += window.wait(REPORT_INTERVAL_S / 5)
            for item in window.take():
                if isinstance(item, StageSettings):
                    control.send(checked_widths(renderer, item))
                    engine.use(item)
                else:
                    engine.add(item)
            window.release(engine.step())
            if not engine.busy:
                break
        report = engine.collect()
        if report.results or report.again or engine.busy or waited_s:
            control.send(replace(report, waited_s=waited_s))


def _fork_renderers(renderer: Any, launch: Launch, inboxes: list[Channel], control: Channel) -> list[Channel]:
    """Returns the channels that their requests come from.

    Forked after the imports but before any thread or device exists, they start at once and share this
    process's memory. They render while the weights load.
    """
    from omni_batch.engine.render import TENSOR_REDUCERS

    allowance = decoding_allowance(launch.memory_bytes, len(inboxes))
    outboxes: list[Channel] = []
    for index, inbox in enumerate(inboxes):
        allowance.index = index
        ours, theirs = (Channel(end, TENSOR_REDUCERS) for end in socket.socketpair())
        outboxes.append(ours)
        others = [control, *outboxes, *(other for other in inboxes if other is not inbox)]
        _fork(partial(_render, renderer, launch.settings, allowance, inbox, theirs), closing=others)
        inbox.close()
        theirs.close()
    return outboxes


def _die_with(processes: list[Any]) -> None:
    """Once a process of vLLM's own is gone, its client waits for the next output for ever."""
    while all(process.is_alive() for process in processes):
        time.sleep(0.5)
    print("One of vLLM's processes ended", file=sys.stderr)
    os._exit(1)


def _render(
    base: Any, settings: StageSettings, allowance: Allowance, inbox: Channel, engine: Channel
) -> None:
    from omni_batch.engine.render import RowRenderer

    context = cache(engine.receive)  # the one thing that the engine sends, once it has loaded
    renderer = RowRenderer(base, context, allowance)
    renderer.use_one_core()
    if settings.stage.prompt.truncate:
        context()  # waiting with rows in hand would look like a hang
    while True:
        inbox.send(None)  # asks for more, only now that the engine has taken the last
        settings, works = inbox.receive()
        requests, failures = [], []
        for work, outcome in zip(works, renderer.render(settings, works), strict=True):
            if isinstance(outcome, RowError):
                failures.append(Result(work.request_id, error=outcome))
            else:
                requests.append(outcome)
        inbox.send(failures)
        if requests:
            engine.send(requests)

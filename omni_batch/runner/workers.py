"""Starting workers when they are needed, and keeping one for as long as the model stays the same."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from omni_batch.backend.messages import EngineSpec, Launch, StageSettings
from omni_batch.backend.protocol import Backend
from omni_batch.columns.table import included
from omni_batch.config import Job
from omni_batch.hardware import granted_memory_bytes
from omni_batch.io.budget import window_bytes
from omni_batch.worker.process import Worker

# A kept engine may start on a trial of three rows, and must be sized for the job after it.
ROWS_OF_A_KEPT_ENGINE = 1000


class Workers:
    """Holds at most one worker. It stays loaded through a stage that servers answer."""

    def __init__(self) -> None:
        self.sharers = 1  # of this machine's memory
        self.expected_rows = 0  # where more are to come than one call knows of
        self._worker: Worker | None = None
        self._endpoint: Backend | None = None
        self._glanced_at: list[StageSettings] = []

    def for_stage(self, job: Job, number: int, rows: int, log: Callable[[str], None]) -> Backend:
        settings, *later = (
            StageSettings(stage, included(job, stage), job.limits) for stage in job.stages[number:]
        )
        self.end_stage()
        for each in later:
            if each.stage.model.endpoint and each not in self._glanced_at:
                from omni_batch.remote.endpoint import glance

                glance(each)  # a wrong key in the last stage should not wait for the first
                self._glanced_at.append(each)
        if settings.stage.model.endpoint:
            from omni_batch.remote.endpoint import Endpoint  # `openai` is slow to import

            self._endpoint = Endpoint(settings, job.run.stall_timeout_s, window_bytes(job.run, self.sharers))
            return self._endpoint
        later = [each for each in later if not each.stage.model.endpoint]
        worker = self._worker
        if worker and not worker.closed and worker.engine.serves(settings.stage):
            worker.run, worker.log = job.run, log
            if worker.settings != settings:
                worker.use(settings)
            return worker
        self.close()
        memory = granted_memory_bytes() // self.sharers
        window = window_bytes(job.run, self.sharers)
        rows = max(rows, self.expected_rows)
        rows = max(rows, ROWS_OF_A_KEPT_ENGINE) if _kept.get() else rows
        launch = Launch(
            EngineSpec.shared_by([each.stage for each in (settings, *later)]),
            settings,
            later,
            rows,
            memory,
            window,
        )
        self._worker = Worker(launch, job.run, log)
        return self._worker

    def end_stage(self) -> None:
        endpoint, self._endpoint = self._endpoint, None
        if endpoint:
            endpoint.close()

    def close(self) -> None:
        self.end_stage()
        worker, self._worker = self._worker, None
        if worker:
            worker.close()


_kept: ContextVar[Workers | None] = ContextVar("kept", default=None)


@contextmanager
def keep_engine() -> Iterator[None]:
    """Inside this block, consecutive calls of `run` with the same model and engine settings load it once.

    Replicas last for one call only, so with several GPUs set `cluster.replicas` to 1.
    """
    with workers() as kept:
        token = _kept.set(kept)
        try:
            yield
        finally:
            _kept.reset(token)


@contextmanager
def workers() -> Iterator[Workers]:
    if (kept := _kept.get()) is not None:
        yield kept
        return
    own = Workers()
    try:
        yield own
    finally:
        own.close()

"""A planned job: its rows, and where they are stored."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Self

from omni_batch.config import Job
from omni_batch.errors import JobError
from omni_batch.io.folder import Folder
from omni_batch.plan.hashing import Hashing, StoredStage, version_1_stages
from omni_batch.plan.identity import result_identity
from omni_batch.plan.record import StoredPlan, edition_of, read_plan
from omni_batch.plan.update import edition_being_applied
from omni_batch.sources import Source
from omni_batch.store.lease import Lease, lease
from omni_batch.store.ledger import Ledger
from omni_batch.store.stage import Shape, Store


@dataclass(frozen=True)
class Plan:
    job: Job  # with hub models pinned to commits
    source: Source
    part_rows: int
    folder: Folder  # where rows are stored
    output: Folder  # the same, except in an update, whose folder lies within it
    digest: str  # of the stored plan
    edition: int
    cuts: Sequence[int]
    version_1_stages: list[StoredStage] | None  # a folder keeps its original hash version
    templates: Sequence[Mapping[str, str]]  # each stage's template files, as they were when it was planned
    added_reuse: int = 0  # how many of the first folders in run.reuse an update put there

    @classmethod
    def of(cls, record: StoredPlan, job: Job, source: Source, folder: Folder) -> Self:
        stored = record["digest"], edition_of(record), record.get("cuts", ()), version_1_stages(record)
        return cls(job, source, record["part_rows"], folder, folder, *stored, record.get("templates", ()))

    def updating(self, earlier: Sequence[Folder]) -> Self:
        """This plan as an update of `earlier[0]`, reusing the answers in all of `earlier`."""
        job = with_reuse(self.job, [*(folder.url for folder in earlier), *self.job.run.reuse])
        return replace(self, job=job, output=earlier[0], added_reuse=len(earlier))

    def applied(self) -> Self:
        """This plan after its update has been moved into place."""
        return replace(self, job=self.given_job, folder=self.output, added_reuse=0)

    @property
    def is_update(self) -> bool:
        return self.added_reuse > 0

    @property
    def given_job(self) -> Job:
        return with_reuse(self.job, self.job.run.reuse[self.added_reuse :])

    def shares(self) -> list[range]:
        """This shard's ranges. Each addition to the source is split separately, to balance the new rows."""
        run = self.job.run
        bounds = [0, *(self.cuts if is_sharded(self.job) else ()), self.source.num_rows]
        shares = [range(a + (own := run.rows_of(b - a)).start, a + own.stop) for a, b in pairwise(bounds)]
        return [rows for rows in shares if rows] or shares[-1:]

    def hashing(self, stage: int) -> Hashing:
        stored = self.version_1_stages[stage] if self.version_1_stages else None
        return Hashing.of(result_identity(self.job, self.job.stages[stage]), stored)

    def store(self, stage: int) -> Store:
        job, features = self.job, (self.source.schema.metadata or {}).get(b"huggingface")
        sections = vars(job.output), map(vars, job.stages)
        shape = Shape.of(self.source.num_rows, self.part_rows, *sections, features, self.edition)
        return Store(self.folder, shape, stage)

    def ledger(self, stage: int) -> Ledger:
        return Ledger(self.store(stage))

    @contextmanager
    def lease(self, rows: range) -> Iterator[Lease]:
        with ExitStack() as held:
            if self.is_update:  # so that nobody deletes or replaces the folders that it reads and writes
                held.enter_context(Lease(self.output, rows).held())
            yield held.enter_context(lease(self.folder, rows, self._verify))

    def _verify(self) -> None:
        """Raise `JobError` if the folder has been given another plan since this one was made."""
        stored = read_plan(self.folder) or {}
        is_same = (stored.get("digest"), stored.get("rows")) == (self.digest, self.source.num_rows)
        if not is_same or edition_being_applied(self.output):
            raise JobError(
                f"output.path: another job was started in {self.output}, or this one grew or was updated, "
                "while this run was starting."
            )


def is_sharded(job: Job) -> bool:
    return int(job.run.shard.partition("/")[2]) > 1


def with_reuse(job: Job, folders: list[str]) -> Job:
    return job.model_copy(update={"run": job.run.model_copy(update={"reuse": folders})})

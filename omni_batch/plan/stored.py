"""A job as its output folder records it, for reading that output with no source and no model."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

from omni_batch.config import Job
from omni_batch.errors import JobError
from omni_batch.io.folder import Folder
from omni_batch.plan.record import StoredPlan, edition_of, read_plan
from omni_batch.store.layout import FORMAT_VERSION
from omni_batch.store.ledger import Ledger
from omni_batch.store.stage import Shape, Store


@dataclass(frozen=True)
class StoredJob:
    folder: Folder
    record: StoredPlan

    @classmethod
    def open(cls, command: str, path: str, storage_options: Mapping[str, Any] | None = None) -> Self:
        """`command` is named in errors."""
        folder = Folder(path, storage_options)
        if (record := read_plan(folder)) is None:
            raise JobError(f"{command}: no job has been started in {folder}.")
        if record["format_version"] != FORMAT_VERSION:
            raise JobError(
                f"{command}: the plan in {folder} is damaged, or from another release of omni_batch."
            )
        return cls(folder, record)

    @property
    def rows(self) -> range:
        return range(self.record["rows"])

    def job(self) -> Job:
        """With credentials hidden. A folder may be anyone's, so never follow a prompt's `outside_keys`."""
        job = self.record["job"]
        source = job["source"] | {"path": job["source"]["path"] or ["."]}
        return self.with_templates(Job.model_validate(job | {"source": source}))

    def with_templates(self, job: Job) -> Job:
        return job.with_templates(self.record.get("templates", ()))

    def store(self, stage: int) -> Store:
        job = self.record["job"]
        shape = Shape.of(
            self.record["rows"],
            self.record["part_rows"],
            job["output"],
            job["stages"],
            edition=edition_of(self.record),
        )
        return Store(self.folder, shape, stage % len(job["stages"]))

    def ledger(self, stage: int) -> Ledger:
        return Ledger(self.store(stage))

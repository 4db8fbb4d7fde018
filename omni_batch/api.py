"""Running a job from Python, and reading what it wrote."""

import os
from collections.abc import Iterator, Mapping
from itertools import chain
from typing import TYPE_CHECKING, Any

from omni_batch.arrow.python import to_rows
from omni_batch.config import Job
from omni_batch.config.load import JobLike, load_job
from omni_batch.estimate import estimate
from omni_batch.export.rows import committed_tables
from omni_batch.io.folder import open_url
from omni_batch.job import run_job
from omni_batch.plan.stored import StoredJob

if TYPE_CHECKING:
    import pyarrow.dataset


class Summary(dict[str, Any]):
    """The contents of summary.json."""

    def __init__(self, values: dict[str, Any], job: Job) -> None:
        super().__init__(values)
        self._output = job.output

    def dataset(self) -> pyarrow.dataset.Dataset:
        """The output rows, in input order. Nothing is read until you ask, as with `.to_table()`."""
        import pyarrow.dataset

        output = self._output
        filesystem, root = open_url(output.path, output.storage_options)
        parts = sorted(filesystem.ls(f"{root}/data", detail=False))
        return pyarrow.dataset.dataset(parts, format=output.format, filesystem=filesystem)


def run(job: JobLike, /, **overrides: Any) -> Summary:
    """Run or resume a job, given by name, as the path of its file, or as a dict.

    Overrides are merged over it: `sampling={"max_tokens": 64}`, or `**{"sampling.max_tokens": 64}`.
    Raises `JobError`, `RunError` or `Stopped` where the command would exit with 2, 1 or 75.
    """
    loaded = load_job(job, overrides=overrides)
    return Summary(execute(loaded), loaded)


def execute(job: Job) -> dict[str, Any]:
    return estimate(job) if job.run.estimate and not job.run.dry_run else run_job(job)


def read(
    folder: str | os.PathLike[str],
    where: str | None = None,
    errors: bool = False,
    storage_options: Mapping[str, Any] | None = None,
) -> Iterator[dict[str, Any]]:
    """The rows that a job has committed so far, in input order, with those not yet in `data/`.

    `where` is an expression that selects rows. With `errors`, only failed rows are given.
    """
    stored = StoredJob.open("read", os.fspath(folder), storage_options)
    return chain.from_iterable(map(to_rows, committed_tables(stored, -1, where, errors)))

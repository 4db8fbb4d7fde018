"""Running a job from Python, and reading what it wrote."""

from typing import TYPE_CHECKING, Any

from omni_batch.config import Job
from omni_batch.config.load import JobLike, load_job
from omni_batch.io.folder import open_url
from omni_batch.job import run_job

if TYPE_CHECKING:
    import pyarrow.dataset


class Summary(dict[str, Any]):
    """The contents of summary.json."""

    def __init__(self, values: dict[str, Any], job: Job) -> None:
        super().__init__(values)
        self._output = job.output

    def dataset(self) -> "pyarrow.dataset.Dataset":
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
    return Summary(run_job(loaded), loaded)

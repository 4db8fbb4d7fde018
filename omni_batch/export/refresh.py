"""Keeping the exports in an output folder true to its rows, also those that the `export` command wrote."""

import json
import logging

from omni_batch.config import Job
from omni_batch.config.building import Export
from omni_batch.errors import JobError
from omni_batch.export.files import write_exports
from omni_batch.plan.stored import StoredJob
from omni_batch.store.layout import EXPORTED
from omni_batch.store.ownership import delete_export

log = logging.getLogger(__name__)


def refresh_exports(stored: StoredJob, job: Job, has_new_rows: bool) -> dict[str, int]:
    """Returns how many lines or files each export that was written has."""
    folder = stored.folder
    counts = write_exports(stored, job, only_missing=not has_new_rows)
    for name in sorted(folder.sizes(EXPORTED).keys() - job.export.keys()) if has_new_rows else ():
        try:
            recorded = json.loads(folder.read(f"{EXPORTED}/{name}"))
            export = Export.model_validate({"as" if k == "layout" else k: v for k, v in recorded.items()})
            counts |= write_exports(stored, job.model_copy(update={"export": {name: export}}))
        except (JobError, ValueError) as error:
            cause = error if isinstance(error, JobError) else "it was interrupted."
            log.warning("The export %s is out of date, and cannot be written again: %s", name, cause)
            delete_export(folder, name)
            folder.delete([f"{EXPORTED}/{name}"])
    return counts

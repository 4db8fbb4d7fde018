"""Make a job's plan, or take up the one that its output folder holds."""

import json
import logging
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from itertools import product
from typing import Any

from blake3 import blake3

from omni_batch.config import Job
from omni_batch.errors import JobError
from omni_batch.io.folder import Folder
from omni_batch.plan.first_shard import turn_to_plan
from omni_batch.plan.hashing import HASH_VERSION, Hashing, StoredStage, version_1_stages
from omni_batch.plan.identity import FixedSettings, changes, result_identity, settings
from omni_batch.plan.models import pin_models
from omni_batch.plan.output import settle_output
from omni_batch.plan.sizing import choose_part_rows
from omni_batch.secrets import bare_urls, redact_urls, redact_values, redacted_job
from omni_batch.sources import Source, open_source
from omni_batch.store.layout import EVERY_ROW, FORMAT_VERSION, PLAN
from omni_batch.store.lease import Busy, Lease, lease
from omni_batch.store.ledger import Ledger
from omni_batch.store.ownership import clear, foreign_entries, has_rows, is_overwriting, is_unfinished
from omni_batch.store.stage import Shape, Store

StoredPlan = dict[str, Any]  # the contents of plan.json
_RECORD_KEYS = {"digest", "rows", "job", "commits", "source", "part_rows", "settings"}

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Plan:
    job: Job  # with hub models pinned to commits
    source: Source
    part_rows: int
    folder: Folder
    digest: str  # of the stored plan
    version_1_stages: list[StoredStage] | None = None  # a folder keeps the hashes that it began with

    def hashing(self, stage: int) -> Hashing:
        stored = self.version_1_stages[stage] if self.version_1_stages else None
        return Hashing.of(result_identity(self.job, self.job.stages[stage]), stored)

    def store(self, stage: int) -> Store:
        job, features = self.job, (self.source.schema.metadata or {}).get(b"huggingface")
        shape = Shape.of(
            self.source.num_rows, self.part_rows, vars(job.output), map(vars, job.stages), features
        )
        return Store(self.folder, shape, stage)

    def ledger(self, stage: int) -> Ledger:
        return Ledger(self.store(stage))

    def lease(self, rows: range) -> AbstractContextManager[Lease]:
        return lease(self.folder, rows, self._verify)

    def _verify(self) -> None:
        """Raise `JobError` if another job has taken the folder since this plan was made."""
        if (read_plan(self.folder) or {}).get("digest") != self.digest:
            raise JobError(
                f"output.path: another job was started in {self.folder} while this one was starting."
            )


def make_plan(job: Job, check: Callable[[Source], None]) -> Plan:
    """`check` may refuse the source before anything is written or deleted. A dry run does neither."""
    _check_counts(job)
    with turn_to_plan(job):
        return _make_plan(job, check)


def _make_plan(job: Job, check: Callable[[Source], None]) -> Plan:
    folder = Folder(job.output.path, job.output.storage_options)

    def resolved(known: StoredPlan) -> tuple[Source, Job, dict[str, str], FixedSettings]:
        """With the revisions and scans that `known` holds."""
        source = open_source(job.source, known=known.get("source"))
        check(source)
        pinned, commits = pin_models(settle_output(job, source), known.get("commits", {}))
        return source, pinned, commits, settings(pinned, source)

    while True:  # again if another shard stores a plan first
        stored = _stored_plan(folder, job)
        resumable = _resumable(folder, job, stored)
        # A first run.overwrite asks the hub again. Repeated, it must find its own job, whatever is there now.
        known = {} if overwrites_alone(job) and not is_overwriting(folder) else resumable
        source, pinned, commits, current = resolved(known)
        differences = changes(resumable["settings"], current) if resumable else []
        if resumable and not differences:
            return _resumed(resumable, pinned, source, folder)
        if known and job.run.overwrite:
            source, pinned, commits, current = resolved({})
        record = _record(pinned, source, commits, current)
        if stored:
            is_stored = _replace(folder, stored, record, job, differences)
        else:
            is_stored = job.run.dry_run or folder.create(PLAN, _encoded(record))
        if is_stored:
            return Plan(pinned, source, record["part_rows"], folder, record["digest"])


def overwrites_alone(job: Job) -> bool:
    """Shards start at any time and start again, so for them overwriting never deletes this same job."""
    return job.run.overwrite and int(job.run.shard.partition("/")[2]) == 1


def read_plan(folder: Folder) -> StoredPlan | None:
    try:
        record = json.loads(folder.read(PLAN))
    except FileNotFoundError:
        return None
    except ValueError:
        record = None
    version = record.get("format_version") if isinstance(record, dict) else None
    is_whole = version is not None and (version != FORMAT_VERSION or record.keys() >= _RECORD_KEYS)
    return record if is_whole else {"format_version": None}


def _check_counts(job: Job) -> None:
    """vLLM checks these too, but only after the plan has been stored."""
    for stage, key in product(job.stages, ("n", "max_tokens", "logprobs", "prompt_logprobs")):
        try:
            int(stage.sampling.get(key) or 0)
        except (ValueError, TypeError, OverflowError):
            raise JobError(
                f"sampling.{key}: expected a whole number, found {stage.sampling[key]!r}."
            ) from None


def _stored_plan(folder: Folder, job: Job) -> StoredPlan | None:
    # The plan is the first thing written, so listing before reading it never mistakes a shard's files.
    found = foreign_entries(folder)
    stored = read_plan(folder)
    if stored is None and found:
        raise JobError(
            f"output.path: {folder} holds files that omni_batch did not write ({', '.join(found[:5])}). "
            "Choose a new or empty folder; run.overwrite does not delete them."
        )
    if stored and (version := stored["format_version"]) != FORMAT_VERSION and not job.run.overwrite:
        state = (
            "is damaged" if version is None else f"has format {version}, and this omni_batch {FORMAT_VERSION}"
        )
        raise JobError(
            f"output.path: the plan in {folder} {state}. Resume with the release that began the job, or set "
            "run.overwrite=true to start over."
        )
    return stored


def _resumable(folder: Folder, job: Job, stored: StoredPlan | None) -> StoredPlan:
    """The stored plan, if this run is to go on with it should it be of the same job. Otherwise empty."""
    if not stored or stored["format_version"] != FORMAT_VERSION:
        return {}
    return {} if overwrites_alone(job) and not is_unfinished(folder, stored["rows"]) else stored


def _resumed(record: StoredPlan, job: Job, source: Source, folder: Folder) -> Plan:
    if overwrites_alone(job):
        log.warning("run.overwrite: this same job is unfinished in the folder, so it resumes.")
        # Their cause may have been fixed, and whoever overwrites expects them to be computed.
        job = job.model_copy(update={"run": job.run.model_copy(update={"retry_errors": True})})
    elif job.run.overwrite:
        log.warning("run.overwrite: the folder holds this same job, so this shard resumes it.")
    return Plan(job, source, record["part_rows"], folder, record["digest"], version_1_stages(record))


def _record(job: Job, source: Source, commits: dict[str, str], current: FixedSettings) -> StoredPlan:
    decisive = {"part_rows": choose_part_rows(job, source), "settings": current}
    return {
        "format_version": FORMAT_VERSION,
        "hash_version": HASH_VERSION,
        "digest": blake3(_encoded(decisive)).hexdigest(16),
        "rows": source.num_rows,
        "job": redacted_job(job),
        "commits": commits,
        "salts": [Hashing.of(result_identity(job, stage)).salt.hex() for stage in job.stages],
        "media_root": source.media_root and bare_urls(source.media_root),
        "source": redact_values(source.snapshot(), redact_urls),
        **decisive,
    }


def _replace(
    folder: Folder, stored: StoredPlan, record: StoredPlan, job: Job, differences: list[str]
) -> bool:
    """Clear the folder and store a new plan. False if someone else replaced the stored one first."""
    changed = f"output.path: {folder} holds a different job.\n" + "".join(
        f"  {line}\n" for line in differences
    )

    def protect_rows() -> None:
        if not job.run.overwrite and has_rows(folder):
            raise JobError(
                f"{changed}Undo that, choose another output.path, or set run.overwrite=true to start over."
            )

    try:
        protect_rows()
        if job.run.dry_run:
            return True
        with Lease(folder, EVERY_ROW).held():
            if read_plan(folder) != stored:
                return False
            protect_rows()
            clear(folder)
            folder.write(PLAN, _encoded(record))
            return True
    except JobError as error:
        if read_plan(folder) != stored:
            return False
        if isinstance(error, Busy) and differences:
            raise JobError(f"{changed}{error}") from None
        raise


def _encoded(record: StoredPlan) -> bytes:
    return json.dumps(record).encode()

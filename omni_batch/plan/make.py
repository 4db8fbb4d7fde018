"""Make a job's plan, or resume the one in its output folder."""

import logging
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import product

from omni_batch.config import Job
from omni_batch.errors import JobError
from omni_batch.io.folder import STATE, Folder
from omni_batch.plan.first_shard import turn_to_plan
from omni_batch.plan.identity import apart_from_rows, changes, settings
from omni_batch.plan.losses import check_rows_remain
from omni_batch.plan.models import pin_models
from omni_batch.plan.output import settle_output, without_speech
from omni_batch.plan.plan import Plan, is_sharded, with_reuse
from omni_batch.plan.record import Resolved, StoredPlan, edition_of, encoded, grown_record, new_record
from omni_batch.plan.record import read_plan as read_plan
from omni_batch.plan.stored import StoredJob
from omni_batch.plan.update import apply_update, edition_being_applied, unfinished_updates, update_folder
from omni_batch.sources import Source, open_source
from omni_batch.store.layout import DATA, EVERY_ROW, FORMAT_VERSION, PLAN, REPORT, SUMMARY
from omni_batch.store.lease import Busy, Lease
from omni_batch.store.ownership import clear, foreign_entries, has_rows, is_overwriting, is_unfinished

log = logging.getLogger(__name__)


class _NeedsScan(Exception):
    """The stored plan's snapshot does not cover the source."""


def make_plan(job: Job, check: Callable[[Source], None], is_planned: bool = False) -> Plan:
    """`check` may refuse the source before anything is written or deleted. A dry run does neither.

    With `is_planned`, a stored plan is neither grown nor given an update.
    """
    _check_counts(job)
    if job.run.update and job.run.overwrite:
        raise JobError("run.update keeps the answers that run.overwrite deletes. Set only one of them.")
    planner = _Planner(job, Folder(job.output.path, job.output.storage_options), check, is_planned)
    if job.run.dry_run or is_planned or not is_sharded(job):
        return planner.plan()
    with suppress(_NeedsScan):
        return replace(planner, may_scan=False).plan()
    with turn_to_plan(job):
        return planner.plan()


def overwrites_alone(job: Job) -> bool:
    """False for shards: they start and restart at any time, so must not delete their own job's rows."""
    return job.run.overwrite and not is_sharded(job)


@dataclass(frozen=True)
class _Planner:
    """Its steps return None if another shard stored a plan first."""

    job: Job
    output: Folder
    check: Callable[[Source], None]
    is_planned: bool
    may_scan: bool = True

    def plan(self) -> Plan:
        while not (plan := self._attempt()):
            pass
        return plan

    def _attempt(self) -> Plan | None:
        job, output = self.job, self.output
        if not job.run.dry_run and (edition := edition_being_applied(output)):
            apply_update(output, edition)
        stored = _stored_plan(output, job)
        resumable = _resumable(output, job, stored)
        updates = unfinished_updates(output, resumable) if job.run.update and resumable else []
        earlier = [output, *(folder for folder, _ in updates)]
        if updates and self._goes_on(updates[-1][1], found := self._resolved(updates[-1][1])):
            plan = self._continued(*updates[-1], found)
            return plan and plan.updating(earlier[:-1])

        # A new run.overwrite resolves hub revisions again. A resumed one keeps those that it pinned.
        # An update resolves the dataset's revision again, and keeps the pinned models.
        known = resumable
        if overwrites_alone(job) and not is_overwriting(output):
            known = _unpinned(known) and _unpinned(known) | {"commits": {}}
        elif job.run.update and not self.is_planned:
            known = _unpinned(known)
        found = self._resolved(known)
        if resumable and self._goes_on(resumable, found):
            return self._continued(output, resumable, found)
        differences = changes(resumable["settings"], found.settings) if resumable else []
        if known and job.run.overwrite:
            found = self._resolved({})
        elif found.source.reordering:
            found = self._resolved({"source": found.source.snapshot(), "commits": found.commits}, False)
        if job.run.update and resumable and not self.is_planned and has_rows(output):
            check_rows_remain(output, resumable, found)
            return self._updating([resumable, *(record for _, record in updates)], earlier, found)
        record = new_record(found)
        if stored:
            is_stored = _replace(output, stored, record, job, differences)
        else:
            is_stored = job.run.dry_run or output.create(PLAN, encoded(record))
        return Plan.of(record, found.job, found.source, output) if is_stored else None

    def _resolved(self, known: StoredPlan, keeps_order: bool = True) -> Resolved:
        """With the revisions and scans that `known` holds."""
        snapshot = known["source"] | {"rows": known.get("rows")} if known else None
        source = open_source(self.job.source, snapshot, keeps_order, self._before_scan)
        self.check(source)
        pinned, commits = pin_models(settle_output(self.job, source), known.get("commits", {}))
        if known and "speech" in {*pinned.output.include} - {*self.job.output.include}:
            # Release 0.1.0 gave a batch file's audio lines no column, and its jobs resume without one.
            released = without_speech(pinned)
            if not changes(known.get("settings", {}), settings(released, source)):
                pinned = released
        return Resolved(pinned, source, commits, settings(pinned, source))

    def _before_scan(self) -> None:
        if not self.may_scan:
            raise _NeedsScan

    def _goes_on(self, stored: StoredPlan, found: Resolved) -> bool:
        """Whether this is the stored job, unchanged or with rows added. An empty job is replaced instead."""
        if not changes(stored["settings"], found.settings):
            return True
        may_grow = found.source.has_old_rows and stored["rows"] and not self.job.run.overwrite
        return bool(may_grow) and not changes(*map(apart_from_rows, (stored["settings"], found.settings)))

    def _continued(self, folder: Folder, stored: StoredPlan, found: Resolved) -> Plan | None:
        job, source = found.job, found.source
        if not changes(stored["settings"], found.settings):
            return _resumed(stored, job, source, folder)
        gained = source.num_rows - stored["rows"]
        if not self.is_planned:
            try:
                record = self._grown(folder, stored, found)
            except Busy:
                if not is_sharded(job):
                    raise
                if read_plan(folder) != stored:
                    return None
            else:
                if record and gained:
                    log.warning("The source has %s new rows.", f"{gained:,}")
                return Plan.of(record, job, source, folder) if record else None
        if gained:
            log.warning(
                "The source has gained %s rows since the job began. They wait for the next run.", gained
            )
        source.drop_new_rows()
        return Plan.of(stored, job, source, folder)

    def _grown(self, folder: Folder, stored: StoredPlan, found: Resolved) -> StoredPlan | None:
        record = grown_record(stored, found, StoredJob(folder, stored).ledger(-1).is_complete())
        if self.job.run.dry_run:
            return record
        with Lease(self.output, EVERY_ROW).held():
            if read_plan(folder) != stored or edition_being_applied(self.output):
                return None
            if (
                record["rows"] > stored["rows"]
            ):  # with no report, the run that completes it writes the exports
                folder.delete([SUMMARY, REPORT])
            folder.write(PLAN, encoded(record))
        return record

    def _updating(self, records: list[StoredPlan], earlier: list[Folder], found: Resolved) -> Plan | None:
        """Begin an update. `records` are the plans of the output and of its unfinished updates."""
        output, edition = self.output, edition_of(records[-1]) + 1
        folder = update_folder(output, edition)
        # A recorded run.reuse tells later jobs that the folder holds copied answers.
        record = new_record(replace(found, job=with_reuse(found.job, [output.url])), edition)

        def is_first() -> bool:
            stored = read_plan(output) or {}
            return [stored, *(each for _, each in unfinished_updates(output, stored))] == records

        if not self.job.run.dry_run:
            try:
                with Lease(output, EVERY_ROW).held():
                    if not is_first() or edition_being_applied(output):
                        return None
                    folder.delete_tree(DATA)  # of an update whose plan was deleted
                    folder.delete_tree(STATE)
                    folder.write(PLAN, encoded(record))
            except Busy:
                if is_first():
                    raise
                return None
        return Plan.of(record, found.job, found.source, folder).updating(earlier)


def _unpinned(stored: StoredPlan) -> StoredPlan:
    return stored and stored | {"source": stored["source"] | {"hub": None}}


def _check_counts(job: Job) -> None:
    """vLLM checks these too, but only after the plan has been stored."""
    for stage, key in product(job.stages, ("n", "max_tokens", "logprobs", "prompt_logprobs")):
        try:
            int(stage.sampling.get(key) or 0)
        except ValueError, TypeError, OverflowError:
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
    """The stored plan if this run may resume it, provided that the job matches. Otherwise empty."""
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
    return Plan.of(record, job, source, folder)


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
                f"{changed}Set run.update=true to bring it up to date, computing only new and edited "
                "requests. Or undo the change, or choose another output.path. To start over, "
                "run.overwrite=true deletes the answers there."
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
            folder.write(PLAN, encoded(record))
            return True
    except JobError as error:
        if read_plan(folder) != stored:
            return False
        if isinstance(error, Busy) and differences:
            raise JobError(f"{changed}{error}") from None
        raise

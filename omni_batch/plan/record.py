"""plan.json: what it holds for a new job, and for one whose source has grown."""

import json
from dataclasses import dataclass
from typing import Any

from blake3 import blake3

from omni_batch.config import Job, Stage
from omni_batch.io.folder import Folder
from omni_batch.plan.hashing import HASH_VERSION, Hashing
from omni_batch.plan.identity import EDITION, FixedSettings, result_identity
from omni_batch.plan.sizing import choose_part_rows
from omni_batch.prompts.templates import read_template
from omni_batch.secrets import bare_urls, redact, redact_urls, redact_values, redacted_job
from omni_batch.sources import Source
from omni_batch.store.layout import FORMAT_VERSION, PLAN

StoredPlan = dict[str, Any]
_RECORD_KEYS = {"digest", "rows", "job", "commits", "source", "part_rows", "settings"}


@dataclass(frozen=True)
class Resolved:
    """A job with its models pinned and its source opened."""

    job: Job
    source: Source
    commits: dict[str, str]
    settings: FixedSettings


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


def encoded(record: StoredPlan) -> bytes:
    return json.dumps(record).encode()


def edition_of(record: StoredPlan) -> int:
    return int(record.get("edition", 1))


def new_record(resolved: Resolved, edition: int = 1) -> StoredPlan:
    job = resolved.job
    decisive = {"part_rows": choose_part_rows(job, resolved.source), "settings": _settings(resolved, edition)}
    return {
        "format_version": FORMAT_VERSION,
        "hash_version": HASH_VERSION,
        "edition": edition,
        "digest": blake3(encoded(decisive)).hexdigest(16),
        "job": redacted_job(job),
        "templates": [_templates(job, stage) for stage in job.stages],
        "commits": resolved.commits,
        "salts": [Hashing.of(result_identity(job, stage)).salt.hex() for stage in job.stages],
        **_of_source(resolved.source),
        **decisive,
    }


def grown_record(stored: StoredPlan, resolved: Resolved, is_complete: bool) -> StoredPlan:
    """The digest stays, and so do the stages as they were written, since seeds and hashes come from them.

    `cuts` divide the rows into ranges that shards share out one by one. Finished ranges are joined.
    """
    cuts = [*([] if is_complete else stored.get("cuts", [])), stored["rows"]]
    return {
        **stored,
        **_of_source(resolved.source),
        "job": stored["job"] | {"source": redacted_job(resolved.job)["source"]},
        "settings": _settings(resolved, edition_of(stored)),
        "cuts": cuts if resolved.source.num_rows > stored["rows"] else stored.get("cuts", []),
    }


def _templates(job: Job, stage: Stage) -> dict[str, str]:
    """The text of each template file, unless it holds a credential."""
    files = stage.prompt.template_files
    texts = {key: read_template(path, f"prompt.{key}_file") for key, path in files.items()}
    return {key: text for key, text in texts.items() if redact(text, job) == text}


def _of_source(source: Source) -> StoredPlan:
    return {
        "rows": source.num_rows,
        "media_root": source.media_root and bare_urls(source.media_root),
        "source": redact_values(source.snapshot(), redact_urls),
    }


def _settings(resolved: Resolved, edition: int) -> FixedSettings:
    return {**resolved.settings, **({EDITION: [str(edition)] * 2} if edition > 1 else {})}

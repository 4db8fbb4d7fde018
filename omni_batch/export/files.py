"""`export`: files for training and for players, made from a finished output alone."""

import json
import tempfile
from collections.abc import Callable, Iterator, Mapping
from itertools import groupby
from typing import Any

import pyarrow as pa

from omni_batch.arrow.encoding import to_json_value
from omni_batch.arrow.python import to_rows
from omni_batch.columns.schema import all_stage_fields, output_schema
from omni_batch.config import Job
from omni_batch.config.building import Export
from omni_batch.errors import JobError
from omni_batch.export import subtitles
from omni_batch.export.selection import Selection, whole_rows
from omni_batch.export.training import Examples
from omni_batch.plan.output import settle_output
from omni_batch.plan.stored import StoredJob
from omni_batch.runner.checks import check_columns
from omni_batch.sources import Source
from omni_batch.store.layout import EXPORT, EXPORTED
from omni_batch.store.ownership import delete_export
from omni_batch.store.tables import INDEX, indices


class Exporter:
    """Making one checks the export against the output's `schema`."""

    def __init__(
        self, job: Job, name: str, export: Export, schema: pa.Schema, record: Mapping[str, Any] | None = None
    ) -> None:
        number = _stage_number(job, name, export)
        self._name, self._export = name, export
        self._selection = Selection(job, name, export, number, schema)
        key = self._selection.key
        self._segments = job.branching(number).prefix + "segments"
        if export.layout == "rows":
            own = schema.names
        elif export.layout in ("srt", "vtt"):
            if not job.stages[number].prompt.timestamps or any(
                each.gather for each in job.stages[number + 1 :]
            ):
                raise JobError(f"{key}: subtitles need a stage with prompt.timestamps, and no later gather.")
            own = [self._segments, *{"file_name"} & set(schema.names)]
        else:
            self._examples = Examples(job, number, key, schema, record or {})
            own = self._examples.columns
        self.columns = list(dict.fromkeys([*own, *self._selection.columns]))

    def write(self, stored: StoredJob, tables: Iterator[pa.Table]) -> int:
        """Returns the number of lines, or of subtitle files. No file is ever seen half written."""
        folder, place, count = stored.folder, f"{EXPORT}/{self._name}", 0
        if self._export.layout in ("srt", "vtt"):
            delete_export(folder, self._name)
            folder.write(f"{EXPORTED}/{self._name}", b"")
            for name, text in self._subtitles(tables):
                folder.write(f"{place}/{name}", text.encode())
                count += 1
            return count
        with tempfile.NamedTemporaryFile(prefix="omni_batch-export-") as file:
            for line in (line for table in tables for line in self._lines(table)):
                file.write(_ENCODER(line).encode(errors="backslashreplace") + b"\n")
                count += 1
            file.flush()
            folder.write(f"{EXPORTED}/{self._name}", b"")
            folder.upload(f"{place}.jsonl", file.name)
        return count

    def _lines(self, table: pa.Table) -> Iterator[dict[str, Any]]:
        groups, is_ranked = list(self._selection.groups(table)), self._export.best is not None
        if self._export.layout == "preference":
            return self._examples.preferences(table, groups)
        if self._export.layout == "messages":
            return self._examples.conversations(table, groups, only_best=is_ranked)
        places = [each.place for group in groups for each in group[: 1 if is_ranked else None]]
        return map(_finite, to_rows(table.take(pa.array(places, pa.int64())).drop_columns(INDEX)))

    def _subtitles(self, tables: Iterator[pa.Table]) -> Iterator[tuple[str, str]]:
        taken: set[str] = set()
        for table in tables:
            index, segments = indices(table), table[self._segments]
            firsts = [group[0].place for group in self._selection.groups(table)]
            for row, group in groupby(firsts, index.__getitem__):
                if places := [place for place in group if segments[place].is_valid]:
                    name = table["file_name"][places[0]].as_py() if "file_name" in self.columns else None
                    stem = subtitles.file_stem(name, row)
                    taken.add(stem := f"{stem}-{row}" if stem in taken else stem)
                    found = subtitles.joined(segments[place].as_py() for place in places)
                    yield f"{stem}.{self._export.layout}", subtitles.subtitle_text(found, self._export.layout)


_ENCODER: Callable[[Any], str] = json.JSONEncoder(ensure_ascii=False, default=to_json_value).encode


def _finite(value: Any) -> Any:
    """JSON has no NaN and no infinity."""
    if isinstance(value, dict):
        return {key: _finite(each) for key, each in value.items()}
    if isinstance(value, list):
        return list(map(_finite, value))
    return None if isinstance(value, float) and value - value != 0 else value


def _stage_number(job: Job, name: str, export: Export) -> int:
    names = [stage.name for stage in job.stages]
    if export.stage is not None and export.stage not in names:
        raise JobError(f"export.{name}.stage: no stage is named {export.stage!r}. The names are {names}.")
    return len(names) - 1 if export.stage is None else names.index(export.stage)


def check_job(job: Job, source: Source) -> None:
    """Raise JobError for what the source's columns show to be wrong with the job, or with its exports."""
    check_columns(job, source)
    if job.export and source.schema.names:
        schema = output_schema(settle_output(job, source), source.schema, all_stage_fields(job))
        for name, export in job.export.items():
            Exporter(job, name, export, schema)


def export_folder(stored: StoredJob, exports: dict[str, Export]) -> dict[str, int]:
    """Write exports from the folder alone. It may be anyone's, so nothing that its plan names is followed."""
    job = stored.job()
    for name, export in exports.items():
        keys = job.stages[_stage_number(job, name, export)].prompt.outside_keys
        if keys and export.layout in ("messages", "preference"):
            raise JobError(
                f"export.{name}: the prompts need prompt.{keys[0]}, and this command neither imports code "
                "nor opens a file that a folder names. Put the export under the job's `export` key and run "
                "the job again, which reuses its answers. `as: rows` needs no prompts."
            )
    return write_exports(stored, job.model_copy(update={"export": exports}))


def write_exports(stored: StoredJob, job: Job, only_missing: bool = False) -> dict[str, int]:
    """Write `job.export`, and return how many lines or files each that was written has."""
    ledger, folder, counts = stored.ledger(-1), stored.folder, {}
    if job.export and not ledger.is_complete():
        raise JobError(f"export: the job in {folder} is not complete. Run it again to finish it.")
    for name, export in job.export.items() if stored.rows else ():
        marker, settings = f"{EXPORTED}/{name}", export.model_dump_json().encode()
        is_current = only_missing and name in folder.sizes(EXPORTED) and folder.read(marker) == settings
        if is_current and (f"{name}.jsonl" in folder.sizes(EXPORT, name) or folder.sizes(f"{EXPORT}/{name}")):
            continue
        exporter = Exporter(stored.with_templates(job), name, export, ledger.schema(), stored.record)
        counts[name] = exporter.write(
            stored, whole_rows(ledger.read(stored.rows, [*exporter.columns, INDEX]))
        )
        folder.write(marker, settings)
    return counts

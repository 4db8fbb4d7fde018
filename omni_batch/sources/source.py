"""A source: its files scanned into one numbered sequence of rows, of which any range can be read."""

import base64
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any

import pyarrow as pa

from omni_batch.config.schema import SourceConfig
from omni_batch.errors import JobError, RunError, suggest
from omni_batch.records import Rows
from omni_batch.sources import schemas
from omni_batch.sources.detect import MEDIA, TEXT_FORMATS
from omni_batch.sources.digests import content_digest, is_cheap_to_hash
from omni_batch.sources.locate import Located, locate
from omni_batch.sources.partitions import Partition, partition_of, partition_types, with_partition
from omni_batch.sources.reader import Batch, Reader, Scan, slices
from omni_batch.sources.skipped import Skipped
from omni_batch.text import visible

REMOTE_SCAN_THREADS = 32
LOCAL_SCAN_THREADS = 4  # enough to hide a network mount's latency; more only fight over the GIL
MIN_SCAN_ROWS = 1000  # so that a trial with a small limit sees the columns that the full job will


@dataclass(frozen=True, slots=True)
class SourceFile:
    name: str  # relative to the source's folder
    num_rows: int  # within the limit
    num_bytes: int
    fingerprint: str


class Source:
    def __init__(
        self, config: SourceConfig, located: Located, scans: list[Scan], folder_columns: bool
    ) -> None:
        """With `folder_columns`, folder names such as `lang=en` are columns."""
        self._located, self._folder_columns = located, folder_columns
        self._readers = located.readers[: len(scans)]
        self._scans = scans
        self._touched: set[tuple[int, str]] = set()  # files, and later fingerprints of the same content
        starts = accumulate((scan.num_rows for scan in scans), initial=0)
        self._starts = [start if config.limit is None else min(start, config.limit) for start in starts]

        self.files: Sequence[SourceFile] = [
            SourceFile(
                reader.name, self._starts[i + 1] - self._starts[i], reader.num_bytes, self._fingerprint(i)
            )
            for i, reader in enumerate(self._readers)
        ]
        self.num_rows = self._starts[-1]
        self.format = located.format
        self.revision = located.pin["commit"] if located.pin else None
        self.media_root: str | None = located.media_root
        self.is_remote = located.is_remote

        skipped = sum((scan.skipped for scan in scans), located.skipped)
        self.skipped: dict[str, Any] = {"count": skipped.count, "examples": list(skipped.examples)}
        self.schema: pa.Schema = schemas.with_declared_features(self._unified_schema(), located.declared)

    def snapshot(self) -> dict[str, Any]:
        """What `open_source` needs to open this source again without scanning it."""
        distinct = {id(scan.schema): scan.schema for scan in self._scans}
        numbers = {key: number for number, key in enumerate(distinct)}
        return {
            "format": self.format,
            "hub": self._located.pin,
            "folder_columns": self._folder_columns,
            "schemas": [base64.b64encode(schema.serialize()).decode() for schema in distinct.values()],
            "files": [
                {
                    "name": reader.name,
                    "fingerprint": reader.fingerprint,
                    "num_rows": scan.num_rows,
                    "schema": numbers[id(scan.schema)],
                    "marks": [list(mark) for mark in scan.marks],
                    "is_whole": scan.is_whole,
                    "skipped": {"count": scan.skipped.count, "examples": list(scan.skipped.examples)},
                    "digest": scan.digest,
                }
                for reader, scan in zip(self._readers, self._scans, strict=True)
            ],
        }

    def read(self, rows: range, columns: Sequence[str] | None = None) -> Iterator[Rows]:
        """These rows of the whole source, in order and in batches of bounded size."""
        if rows and (rows.step != 1 or rows.start < 0 or rows.stop > self.num_rows):
            raise ValueError(f"{rows} is not a run of rows within range(0, {self.num_rows}).")
        names = self.schema.names
        for name in columns or ():
            if name not in names:
                raise JobError(f"the source has no column {name!r}, only {names}.{suggest(name, names)}")
        schema = self.schema if columns is None else schemas.select(self.schema, dict.fromkeys(columns))
        index = rows.start
        while index < rows.stop:
            number = bisect_right(self._starts, index) - 1
            first, stop = self._starts[number], min(rows.stop, self._starts[number + 1])
            reader, scan = self._readers[number], self._scans[number]
            batches = _read_file(
                reader, scan, range(index - first, stop - first), schema, self._partition(number)
            )
            for batch in batches:
                self._check_unchanged(number)  # after the read, so that no row of an edited file gets out
                yield Rows(reader.name, index - first, index, batch.table, batch.errors)
                index += batch.table.num_rows

    def _partition(self, number: int) -> Partition:
        """A column that the file holds itself goes before its folder's name."""
        partition = partition_of(self._readers[number].name) if self._folder_columns else {}
        return {key: value for key, value in partition.items() if key not in self._scans[number].schema.names}

    def _fingerprint(self, number: int) -> str:
        """A file read with columns from its folders is not the same source as one read without."""
        has_more = self._partition(number) or (self._folder_columns and self._located.format == MEDIA)
        return self._readers[number].fingerprint + (" with folder columns" if has_more else "")

    def _unified_schema(self) -> pa.Schema:
        types = partition_types(partition_of(reader.name) for reader in self._located.readers)
        distinct: dict[tuple[Any, ...], tuple[str, pa.Schema]] = {}
        for number, (reader, scan) in enumerate(zip(self._readers, self._scans, strict=True)):
            keys = self._partition(number)
            if (id(scan.schema), *keys) not in distinct:
                schema = pa.schema([*scan.schema, *((key, types[key]) for key in keys)], scan.schema.metadata)
                distinct[id(scan.schema), *keys] = reader.name, schema
        return schemas.unify(dict(distinct.values()), self._readers[0].declares_types)

    def _check_unchanged(self, number: int) -> None:
        reader, digest = self._readers[number], self._scans[number].digest
        fingerprint = reader.new_fingerprint()
        if fingerprint is None or (number, fingerprint) in self._touched:
            return
        if digest is None or content_digest(reader) != digest:
            raise RunError(
                f"{reader.name} changed after the job was planned. Put it back as it was to resume the job, "
                "or start over with run.overwrite=true."
            )
        self._touched.add((number, fingerprint))


def open_source(config: SourceConfig, known: dict[str, Any] | None = None) -> Source:
    """List and scan the source. `known` is an earlier snapshot, whose unchanged files are not scanned."""
    # A job that began with no columns from folder names must end with none.
    folder_columns = not known or known.get("folder_columns", False)
    located = locate(config, (known or {}).get("hub"), with_labels=folder_columns)
    remembered = _remembered_scans(known) if known and known["format"] == located.format else {}
    shared: dict[bytes, pa.Schema] = {}
    is_small = is_cheap_to_hash(located.readers)

    def scan(reader: Reader, wanted: int | None = None) -> Scan:
        fingerprint, earlier = remembered.get(reader.name, ("", None))
        if earlier and (earlier.is_whole or (wanted is not None and earlier.num_rows >= wanted)):
            is_same = fingerprint == reader.fingerprint
            if is_same or (earlier.digest is not None and earlier.digest == content_digest(reader)):
                reader.fingerprint = fingerprint
                return earlier
        found = _scan_file(reader, None if wanted is None else max(wanted, MIN_SCAN_ROWS))
        was_parsed = located.format in TEXT_FORMATS and found.is_whole  # which takes far longer than hashing
        digest = content_digest(reader) if is_small or was_parsed else None
        return replace(
            found,
            # Thousands of files have a handful of schemas between them, each kept and unified once.
            schema=shared.setdefault(found.schema.serialize().to_pybytes(), found.schema),
            digest=digest if digest and reader.new_fingerprint() is None else None,
        )

    if config.limit is None:
        with ThreadPoolExecutor(REMOTE_SCAN_THREADS if located.is_remote else LOCAL_SCAN_THREADS) as pool:
            return Source(config, located, list(pool.map(scan, located.readers)), folder_columns)
    scans, wanted = [], config.limit
    for reader in located.readers:
        scans.append(scan(reader, wanted))
        wanted -= scans[-1].num_rows
        if wanted <= 0:
            break
    return Source(config, located, scans, folder_columns)


def _remembered_scans(snapshot: dict[str, Any]) -> dict[str, tuple[str, Scan]]:
    """Each file's fingerprint and scan, by its name."""
    known = [pa.ipc.read_schema(pa.py_buffer(base64.b64decode(text))) for text in snapshot["schemas"]]

    def scan(file: dict[str, Any]) -> Scan:
        marks, skipped = [tuple(mark) for mark in file["marks"]], Skipped(**file.get("skipped", {}))
        return Scan(
            file["num_rows"], known[file["schema"]], marks, file["is_whole"], skipped, file.get("digest")
        )

    return {file["name"]: (file["fingerprint"], scan(file)) for file in snapshot["files"]}


def _scan_file(reader: Reader, limit: int | None) -> Scan:
    try:
        scan = reader.scan(limit)
        return replace(scan, schema=schemas.with_features(scan.schema, schemas.features_of(scan.schema)))
    except (JobError, RunError, MemoryError):
        raise
    except Exception as error:  # from any of the parsers; storage raises only RunError
        raise JobError(
            f"source.path: cannot read {reader.name}: {visible(' '.join(str(error).split()))}"
        ) from error


def _read_file(
    reader: Reader, scan: Scan, rows: range, schema: pa.Schema, partition: Partition
) -> Iterator[Batch]:
    """Exactly these rows, cast and within the batch limits."""
    position = rows.start
    to_the_end = scan.is_whole and rows.stop == scan.num_rows
    try:
        for batch in reader.read(scan, rows.start, schema):
            if scan.is_whole and position + batch.table.num_rows > scan.num_rows:
                raise _changed(reader, scan, "more")
            offset = 0
            for piece in slices(batch.table.slice(0, min(batch.table.num_rows, rows.stop - position))):
                errors = {
                    at - offset: cause for at, cause in batch.errors.items() if 0 <= at - offset < len(piece)
                }
                yield Batch(schemas.conform(with_partition(piece, partition), schema), errors)
                offset += piece.num_rows
            position += offset
            if position == rows.stop and not to_the_end:
                return
    except (JobError, RunError, MemoryError):
        raise
    except Exception as error:
        raise RunError(f"cannot read {reader.name} at row {position}: {str(error).strip()}") from error
    if position < rows.stop:
        raise _changed(reader, scan, f"only {position}")


def _changed(reader: Reader, scan: Scan, found: str) -> RunError:
    return RunError(f"{reader.name} had {scan.num_rows} rows when the job was planned, and now has {found}.")

"""A source: its files scanned into one numbered sequence of rows, of which any range can be read."""

from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any

import pyarrow as pa
from blake3 import blake3

from omni_batch.config.schema import SourceConfig
from omni_batch.errors import JobError, RunError, suggest
from omni_batch.records import Rows
from omni_batch.sources import schemas
from omni_batch.sources.detect import MEDIA
from omni_batch.sources.digests import content_digest, is_cheap_to_hash
from omni_batch.sources.locate import Located, locate
from omni_batch.sources.order import Span, continued_order, listed_order, rows_by_file
from omni_batch.sources.partitions import Partition, partition_of, partition_types, with_partition
from omni_batch.sources.reader import Batch, Reader, Scan, slices
from omni_batch.sources.scanning import Scanned, Scanner, member_keys
from omni_batch.sources.snapshot import remembered_scans, schema_from, schema_text, stored_scans

REMOTE_SCAN_THREADS = 32
LOCAL_SCAN_THREADS = 4  # enough to hide a network mount's latency; more only fight over the GIL


@dataclass(frozen=True, slots=True)
class SourceFile:
    name: str  # relative to the source's folder
    num_rows: int  # within the limit
    num_bytes: int
    fingerprint: str


class Source:
    def __init__(
        self,
        config: SourceConfig,
        located: Located,
        scanned: list[Scanned],
        folder_columns: bool,
        continued: dict[str, Any] | None,
    ) -> None:
        """With `folder_columns`, folder names such as `lang=en` are columns.

        If all rows of the snapshot `continued` are still there, they come first, in the order that they had.
        """
        self._located, self._folder_columns = located, folder_columns
        self._readers = located.readers[: len(scanned)]
        self._scans = [
            replace(each.scan, members=member_keys(reader.members)) if reader.members else each.scan
            for reader, each in zip(self._readers, scanned, strict=True)
        ]
        self._touched: set[tuple[int, str]] = set()  # files, and later fingerprints of the same content
        self.format = located.format
        self.revision = located.pin["commit"] if located.pin else None
        self.media_root: str | None = located.media_root
        self.is_remote = located.is_remote
        # A hash of the rows' order, unless that is the order of the files.
        self.reordering: str | None = None

        listed = listed_order([scan.num_rows for scan in self._scans], config.limit)
        old_spans = _spans_of(continued) if continued else []
        spans = continued and self._continue(continued, old_spans, scanned, listed)
        self._lay_out(spans or listed)
        self._old_spans = old_spans

        skipped = sum((scan.skipped for scan in self._scans), located.skipped)
        self.skipped: dict[str, Any] = {"count": skipped.count, "examples": list(skipped.examples)}
        files = [(self._readers[n].name, self._scans[n]) for n in rows_by_file(self._spans)]
        self.schema: pa.Schema = self._schema_of(files, (reader.name for reader in located.readers))
        # Whether the snapshot's rows read as they did. A wider type would change their prompts and output.
        self.has_old_rows = bool(
            continued and spans and self.schema.equals(self._old_schema(continued), check_metadata=True)
        )

    def snapshot(self) -> dict[str, Any]:
        """What `open_source` needs to open this source again without scanning it."""
        return {
            "format": self.format,
            "hub": self._located.pin,
            "folder_columns": self._folder_columns,
            **stored_scans(self._readers, self._scans),
            "spans": [list(span) for span in self._spans],
            "schema": schema_text(self.schema),
        }

    def drop_new_rows(self) -> None:
        """Keep just the rows of the snapshot. For a source that `has_old_rows`."""
        spans = zip(self._spans, self._old_spans, strict=False)
        self._lay_out([span._replace(stop=old.stop) for span, old in spans])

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
            place = bisect_right(self._starts, index) - 1
            number, start, _ = self._spans[place]
            first, stop = self._starts[place] - start, min(rows.stop, self._starts[place + 1])
            reader, scan = self._readers[number], self._scans[number]
            partition = self._partition(reader.name, scan)
            batches = _read_file(reader, scan, range(index - first, stop - first), schema, partition)
            for batch in batches:
                self._check_unchanged(number)  # after the read, so that no row of an edited file gets out
                yield Rows(reader.name, index - first, index, batch.table, batch.errors)
                index += batch.table.num_rows

    def _lay_out(self, spans: list[Span]) -> None:
        self._spans = spans
        self._starts = list(accumulate((span.stop - span.start for span in spans), initial=0))
        self.num_rows = self._starts[-1]
        self.files: Sequence[SourceFile] = [
            SourceFile(self._readers[n].name, num_rows, self._readers[n].num_bytes, self._fingerprint(n))
            for n, num_rows in sorted(rows_by_file(spans).items())
        ]

    def _continue(
        self, snapshot: dict[str, Any], old: list[Span], scanned: list[Scanned], listed: list[Span]
    ) -> list[Span] | None:
        present = {reader.name: n for n, reader in enumerate(self._readers) if scanned[n].is_continued}
        names = [file["name"] for file in snapshot["files"]]
        numbers = {number: present[name] for number, name in enumerate(names) if name in present}
        if (spans := continued_order(old, numbers, listed)) is None:
            return None
        order = b"" if spans == listed else str(list(map(tuple, spans))).encode()
        reader = self._readers[0]
        if reader.members and not reader.metadata:  # the one reader of a folder whose files are its rows
            first = scanned[0].old_places[: old[0].stop]
            if any(place >= spans[0].stop for place in first):  # now past source.limit
                return None
            places = [*first, *sorted(set(range(len(reader.members))).difference(first))]
            if places != sorted(places):
                reader.arrange(places)
                order += (keys := member_keys([reader.members[place] for place in places]))
                self._scans[0] = replace(self._scans[0], members=keys)
        self.reordering = blake3(order).hexdigest(12) if order else None
        return spans

    def _partition(self, name: str, scan: Scan) -> Partition:
        """A column in the file takes precedence over a partition key of the same name."""
        partition = partition_of(name) if self._folder_columns else {}
        return {key: value for key, value in partition.items() if key not in scan.schema.names}

    def _fingerprint(self, number: int) -> str:
        """A file read with columns from its folders is not the same source as one read without."""
        reader = self._readers[number]
        has_labels = self._folder_columns and self._located.format == MEDIA
        has_more = has_labels or self._partition(reader.name, self._scans[number])
        return reader.fingerprint + (" with folder columns" if has_more else "")

    def _schema_of(self, files: Sequence[tuple[str, Scan]], all_names: Iterable[str]) -> pa.Schema:
        types = partition_types(map(partition_of, all_names))
        distinct: dict[tuple[Any, ...], tuple[str, pa.Schema]] = {}
        for name, scan in files:
            keys = self._partition(name, scan)
            if (id(scan.schema), *keys) not in distinct:
                schema = pa.schema([*scan.schema, *((key, types[key]) for key in keys)], scan.schema.metadata)
                distinct[id(scan.schema), *keys] = name, schema
        unified = schemas.unify(dict(distinct.values()), self._readers[0].declares_types)
        return schemas.with_declared_features(unified, self._located.declared)

    def _old_schema(self, snapshot: dict[str, Any]) -> pa.Schema:
        if "schema" in snapshot:
            return schema_from(snapshot["schema"])
        earlier = remembered_scans(snapshot)
        return self._schema_of([(name, each.scan) for name, each in earlier.items()], earlier)

    def _check_unchanged(self, number: int) -> None:
        reader, digest = self._readers[number], self._scans[number].digest
        fingerprint = reader.new_fingerprint()
        if fingerprint is None or (number, fingerprint) in self._touched:
            return
        if digest is None or content_digest(reader.files) != digest:
            raise RunError(
                f"{reader.name} changed after the job was planned. If it has only grown, the same command "
                "goes on. Otherwise put it back as it was, or set run.update=true."
            )
        self._touched.add((number, fingerprint))


def open_source(
    config: SourceConfig,
    known: dict[str, Any] | None = None,
    keeps_order: bool = True,
    before_scan: Callable[[], None] = lambda: None,
) -> Source:
    """List and scan the source. `known` is an earlier snapshot, whose unchanged files are not scanned.

    With `keeps_order`, its rows keep their indices if the source has only grown since.
    """
    # A job that began with no columns from folder names must end with none.
    folder_columns = not known or known.get("folder_columns", False)
    located = locate(config, (known or {}).get("hub"), with_labels=folder_columns)
    known = known if known and known["format"] == located.format else None
    remembered = remembered_scans(known) if known else {}
    scanner = Scanner(is_cheap_to_hash(located.readers), before_scan)
    shared: dict[bytes, pa.Schema] = {}

    def scan(reader: Reader, wanted: int | None = None) -> Scanned:
        earlier = remembered.get(reader.name)
        found = scanner(reader, earlier, wanted)
        if earlier and found.scan is earlier.scan:
            return found
        # Thousands of files have a handful of schemas between them, each kept and unified once.
        schema = shared.setdefault(found.scan.schema.serialize().to_pybytes(), found.scan.schema)
        return found._replace(scan=replace(found.scan, schema=schema))

    if config.limit is None:
        with ThreadPoolExecutor(REMOTE_SCAN_THREADS if located.is_remote else LOCAL_SCAN_THREADS) as pool:
            scanned = list(pool.map(scan, located.readers))
    else:
        scanned, wanted = [], config.limit
        for reader in located.readers:
            scanned.append(scan(reader, wanted))
            wanted -= scanned[-1].scan.num_rows
            if wanted <= 0:
                break
    return Source(config, located, scanned, folder_columns, known if keeps_order else None)


def _spans_of(snapshot: dict[str, Any]) -> list[Span]:
    """The first snapshots of format 1 have none, and are given their plan's `rows`."""
    if "spans" in snapshot:
        return [Span(*span) for span in snapshot["spans"]]
    return listed_order([file["num_rows"] for file in snapshot["files"]], snapshot.get("rows"))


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
    except JobError, RunError, MemoryError:
        raise
    except Exception as error:
        raise RunError(f"cannot read {reader.name} at row {position}: {str(error).strip()}") from error
    if position < rows.stop:
        raise _changed(reader, scan, f"only {position}")


def _changed(reader: Reader, scan: Scan, found: str) -> RunError:
    return RunError(f"{reader.name} had {scan.num_rows} rows when the job was planned, and now has {found}.")

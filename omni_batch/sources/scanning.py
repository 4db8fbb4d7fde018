"""Scanning a file, reusing an earlier scan where possible, and checking that its old rows are unchanged."""

from codecs import BOM_UTF8
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

from blake3 import blake3

from omni_batch.errors import JobError, RunError
from omni_batch.sources import schemas
from omni_batch.sources.digests import content_digest, digest_if_appended
from omni_batch.sources.formats.csv import CsvReader
from omni_batch.sources.formats.json import JsonReader, _has_lines
from omni_batch.sources.memory import TableReader
from omni_batch.sources.reader import Reader, Scan, folder_fingerprint
from omni_batch.sources.storage import BUFFER_BYTES, StoredFile
from omni_batch.text import visible

MIN_SCAN_ROWS = 1000  # so that a trial with a small limit sees the columns that the full job will
_KEY_BYTES = 8

TextReader = JsonReader | CsvReader


class Earlier(NamedTuple):
    """A file as a snapshot has it."""

    fingerprint: str
    scan: Scan


class Scanned(NamedTuple):
    scan: Scan
    # Whether each row of the earlier scan is proved to be there, unchanged.
    is_continued: bool = False
    # For a folder whose files are rows: the earlier rows' positions in `Reader.members`.
    old_places: Sequence[int] = ()


@dataclass(frozen=True)
class Scanner:
    hashes_all: bool
    before_scan: Callable[[], None]

    def __call__(self, reader: Reader, earlier: Earlier | None, wanted: int | None) -> Scanned:
        """The scan may stop after `wanted` rows."""
        if earlier is None:
            return Scanned(self._scan(reader, wanted))
        places = _old_places(reader, earlier.scan)
        old = earlier.scan
        if earlier.fingerprint == reader.fingerprint or _was_only_touched(reader, earlier):
            if not old.is_whole and (wanted is None or old.num_rows < wanted):
                return Scanned(self._scan(reader, wanted), True)
            reader.fingerprint = earlier.fingerprint
            return Scanned(old, True, places or ())
        self.before_scan()
        if isinstance(reader, TextReader):
            size = _size_of(earlier.fingerprint)
            digest = _is_appendable(reader, size) and digest_if_appended(reader.file, size, old.digest)
            if digest and (found := _with_new_lines(reader, old, size)):
                return Scanned(replace(found, digest=None if reader.new_fingerprint() else digest), True)
            return Scanned(self._scan(reader, wanted), bool(digest))
        if isinstance(reader, TableReader):
            return Scanned(self._scan(reader, wanted), reader.begins_with(old.num_rows, earlier.fingerprint))
        is_continued = places is not None and _has_only_gained(reader, earlier, places)
        return Scanned(self._scan(reader, wanted), is_continued, places or ())

    def _scan(self, reader: Reader, wanted: int | None) -> Scan:
        self.before_scan()
        found = _scan_file(reader, None if wanted is None else max(wanted, MIN_SCAN_ROWS))
        was_parsed = isinstance(reader, TextReader) and found.is_whole  # which takes far longer than hashing
        digest = content_digest(reader.files) if self.hashes_all or was_parsed else None
        metadata = None
        if table := reader.metadata:
            is_text = isinstance(table, TextReader)
            metadata = table.fingerprint, content_digest(table.files) if is_text else None
        if (digest or metadata) and reader.new_fingerprint() is None:
            return replace(found, digest=digest, metadata=metadata)
        return found


def member_keys(files: Sequence[StoredFile]) -> bytes:
    """Shorter than their names, of which there may be millions."""
    return b"".join(blake3(file.name.encode()).digest(_KEY_BYTES) for file in files)


def _old_places(reader: Reader, old: Scan) -> list[int] | None:
    """Where a folder's earlier files are among its present ones. None if one is gone, or it is no folder."""
    files = reader.members
    if not files:
        return None
    if not old.members:  # from a release that did not record them. The fingerprint shows if this is right
        return sorted(sorted(range(len(files)), key=lambda place: files[place].modified)[: old.num_rows])

    def split(keys: bytes) -> list[bytes]:
        return [keys[start : start + _KEY_BYTES] for start in range(0, len(keys), _KEY_BYTES)]

    present = {key: place for place, key in enumerate(split(member_keys(files)))}
    places = [present.get(key, -1) for key in split(old.members)]
    return None if -1 in places or len(present) < len(files) else places


def _was_only_touched(reader: Reader, earlier: Earlier) -> bool:
    old = earlier.scan
    if isinstance(reader, TextReader) and reader.num_bytes != _size_of(earlier.fingerprint):
        return False
    if old.members and len(old.members) != len(reader.members) * _KEY_BYTES:
        return False
    return old.digest is not None and old.digest == content_digest(reader.files)


def _has_only_gained(reader: Reader, earlier: Earlier, places: Sequence[int]) -> bool:
    """Whether a folder still has all its old files, and its metadata file all its old lines."""
    old, table = earlier.scan, reader.metadata
    members = [reader.members[place] for place in sorted(places)]
    version, digest = old.metadata or ("", None)
    heads, has_its_lines = [], True
    if table:
        if not version:
            return False
        size = _size_of(version)
        if size != table.num_bytes and not _is_appendable(table, size):
            return False
        heads = [table.file.part(0, size)]
        has_its_lines = version == table.fingerprint or (bool(digest) and content_digest(heads) == digest)
    if has_its_lines and folder_fingerprint(members, version) == earlier.fingerprint:
        return True
    return old.digest is not None and old.digest == content_digest([*heads, *members])


def _size_of(fingerprint: str) -> int:
    return int(fingerprint.partition("-")[0])


def _is_appendable(reader: Reader, size: int) -> bool:
    """Whether what follows the first `size` bytes leaves their rows as they were."""
    if not isinstance(reader, TextReader) or reader.num_bytes <= size:
        return False
    file = reader.file
    if not size:
        return True
    try:
        if isinstance(reader, JsonReader) and not (
            _is_json_lines(file.part(0, size)) and _is_json_lines(file)
        ):
            return False
        if file.codec:
            with file.part(0, size).stream() as stream:
                return b"".join(deque(iter(partial(stream.read, BUFFER_BYTES), b""), 1)).endswith(b"\n")
    except JobError, RunError, MemoryError:
        raise
    except Exception:  # from a decompressor: the file was written anew
        return False
    with file.part(size - 1, min(size + 2, file.size)).open() as stored:
        joint = stored.read()
    return joint.startswith(b"\n") or joint[1:].startswith((b"\n", b"\r\n"))


def _is_json_lines(file: StoredFile) -> bool:
    with file.stream() as stream:
        return _has_lines(stream.peek().removeprefix(BOM_UTF8), file.name)


def _with_new_lines(reader: TextReader, old: Scan, size: int) -> Scan | None:
    """Extend the old scan with the bytes after `size`. None if a full scan might give another result."""
    if reader.file.codec or not old.is_whole or not old.num_rows:
        return None
    rest = reader.file.part(size, reader.num_bytes)
    with rest.open() as stored:
        if stored.read(len(BOM_UTF8)) == BOM_UTF8:
            return None
    with suppress(ValueError):  # a scan from the start says what is wrong, if it is for the whole file
        if isinstance(reader, CsvReader):
            new = reader.scan(None, size)
        elif _is_json_lines(rest):
            new = type(reader)(rest).scan(None)
        else:
            return None
        if not new.skipped.count:  # whose line numbers would be off
            marks = [(old.num_rows + row, size + offset) for row, offset in [(0, 0), *new.marks]]
            schema = schemas.unify({"old": old.schema, "new": new.schema}, declared=False)
            return replace(old, num_rows=old.num_rows + new.num_rows, schema=schema, marks=old.marks + marks)
    return None


def _scan_file(reader: Reader, limit: int | None) -> Scan:
    try:
        scan = reader.scan(limit)
        return replace(scan, schema=schemas.with_features(scan.schema, schemas.features_of(scan.schema)))
    except JobError, RunError, MemoryError:
        raise
    except Exception as error:  # from any of the parsers; storage raises only RunError
        raise JobError(
            f"source.path: cannot read {reader.name}: {visible(' '.join(str(error).split()))}"
        ) from error

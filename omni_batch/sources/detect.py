"""Which of the listed files hold the rows, in which format, and a reader for each."""

import posixpath
from collections.abc import Sequence, Set

from omni_batch.errors import JobError, suggest
from omni_batch.sources.cells import modality_of
from omni_batch.sources.formats.arrow import ArrowReader
from omni_batch.sources.formats.csv import CsvReader, UnquotedTsvReader
from omni_batch.sources.formats.documents import DocumentFolderReader
from omni_batch.sources.formats.json import JsonReader, OpenAIBatchReader
from omni_batch.sources.formats.media_folder import FileNames, MediaFolderReader
from omni_batch.sources.formats.parquet import ParquetReader
from omni_batch.sources.formats.text_folder import TextFolderReader
from omni_batch.sources.formats.webdataset import WebDatasetReader
from omni_batch.sources.reader import FileReader, Reader
from omni_batch.sources.storage import StoredFile, suffix_of

# A suffix means the first format that lists it.
FORMATS: dict[str, tuple[type[FileReader], tuple[str, ...]]] = {
    "parquet": (ParquetReader, (".parquet", ".parq", ".pq")),
    "arrow": (ArrowReader, (".arrow", ".arrows", ".feather", ".ipc")),
    "jsonl": (JsonReader, (".jsonl", ".ndjson")),
    "json": (JsonReader, (".json",)),
    "openai_batch": (OpenAIBatchReader, (".jsonl", ".ndjson")),
    "csv": (CsvReader, (".csv",)),
    "tsv": (CsvReader, (".tsv",)),
    "unquoted_tsv": (UnquotedTsvReader, (".tsv",)),
    "webdataset": (WebDatasetReader, (".tar", ".tgz")),
}
# In these, a file is a row.
MEDIA, DOCUMENTS, TEXTS = "media", "documents", "texts"
_DOCUMENT_SUFFIXES, _TEXT_SUFFIXES = (".pdf", ".tif", ".tiff"), (".txt", ".md", ".markdown")
NAMES = [*FORMATS, MEDIA, DOCUMENTS, TEXTS]
BY_SUFFIX = {suffix: name for name, (_, suffixes) in reversed(FORMATS.items()) for suffix in suffixes}


def choose_format(given: str | None, files: Sequence[StoredFile], exact: Set[str]) -> str:
    """`exact` holds the files that were named explicitly; the rest came from a folder or a glob."""
    named = [file for file in files if file.name in exact]
    found = [file for file in files if file.name not in exact]
    if given is not None:
        if given not in NAMES:
            raise JobError(
                f"source.format: {given!r} is not one of {', '.join(NAMES)}.{suggest(given, NAMES)}"
            )
        return given
    kinds = {_format_of(file) for file in files if suffix_of(file.name) not in _DOCUMENT_SUFFIXES} - {None}
    if not kinds and _having(named or found, (".pdf",)):
        return DOCUMENTS
    # A lone .txt file is as likely to hold a row on each line.
    if not kinds and not named and _having(found, _TEXT_SUFFIXES) and not _having(found, _DOCUMENT_SUFFIXES):
        return TEXTS
    if unknown := [file.name for file in named if _format_of(file) is None]:
        raise JobError(
            f"source.format: the name {unknown[0]} tells no format. Set one of {', '.join(NAMES)}."
        )

    examples = _examples(found) | {name: file for file in named if (name := _format_of(file))}
    if not examples:
        seen = f", only such as {found[0].name}" if found else ""
        raise JobError(f"source.path: found no file of a known format ({', '.join(NAMES)}){seen}.")
    if len(examples) > 1:
        listed = " and ".join(f"{name} ({file.name})" for name, file in sorted(examples.items()))
        raise JobError(f"source.format: found {listed}. Choose one, or narrow source.path.")
    [(name, file)] = examples.items()
    return "openai_batch" if name == "jsonl" and JsonReader(file).holds_openai_requests() else name


def make_readers(
    format: str, files: Sequence[StoredFile], exact: Set[str], relative_folder: str | None, with_labels: bool
) -> list[Reader]:
    """`relative_folder` leads from the media root to the files' folder, if that lies within it."""
    if format == MEDIA:
        return _media_readers(files, relative_folder, with_labels)
    if format in (DOCUMENTS, TEXTS):
        filled = [file for file in files if file.size]
        wanted = _having(filled, _DOCUMENT_SUFFIXES if format == DOCUMENTS else _TEXT_SUFFIXES, exact)
        if not wanted:
            raise JobError(f"source.path: found no {format} that are not empty.")
        return [
            DocumentFolderReader(wanted, _within_root(relative_folder))
            if format == DOCUMENTS
            else TextFolderReader(wanted)
        ]
    reader, suffixes = FORMATS[format]
    chosen = [file for file in files if file.name in exact or suffix_of(file.name) in suffixes]
    # If no file has the format's suffix, fall back on the files with unknown suffixes.
    chosen = chosen or [file for file in files if _format_of(file) is None]
    if not chosen:
        raise JobError(f"source.path: found no {format} file.")
    return [reader(file) for file in chosen]


def unread(files: Sequence[StoredFile], readers: Sequence[Reader]) -> list[str]:
    """The names of the files that give no rows. Media beside a table are taken to be what its rows name."""
    used = {file.name for reader in readers for file in reader.files if file.size}
    return [file.name for file in files if file.name not in used and not modality_of(file.name)]


def _having(
    files: Sequence[StoredFile], suffixes: Sequence[str], exact: Set[str] = frozenset()
) -> list[StoredFile]:
    return [file for file in files if suffix_of(file.name) in suffixes or file.name in exact]


def _within_root(relative_folder: str | None) -> str:
    if relative_folder is None:
        raise JobError("source.media_root: a folder of media files must lie within it. Leave it unset.")
    return relative_folder


def _format_of(file: StoredFile) -> str | None:
    return MEDIA if modality_of(file.name) else BY_SUFFIX.get(suffix_of(file.name))


def _is_metadata(file: StoredFile) -> bool:
    return posixpath.basename(file.name) in ("metadata.jsonl", "metadata.csv", "metadata.parquet")


def _examples(found: Sequence[StoredFile]) -> dict[str, StoredFile]:
    """The first file of each format that may hold a folder's rows."""
    media = {posixpath.splitext(file.name)[0]: file for file in found if modality_of(file.name)}
    examples: dict[str, StoredFile] = {}
    for file in found:
        describes_media = media and (_is_metadata(file) or posixpath.splitext(file.name)[0] in media)
        if (name := _format_of(file)) and not describes_media:
            examples.setdefault(name, file)
    if examples.keys() - {"json", "jsonl"}:
        examples.pop("json", None)  # statistics and settings, written beside the data
    # Beside files that hold rows, media are what those rows refer to.
    return examples or ({MEDIA: next(iter(media.values()))} if media else {})


def _media_readers(
    files: Sequence[StoredFile], relative_folder: str | None, with_labels: bool
) -> list[Reader]:
    media = [file for file in files if modality_of(file.name)]
    if not media:
        raise JobError("source.path: found no image, audio or video file.")
    relative_folder = _within_root(relative_folder)
    metadata = [file for file in files if _is_metadata(file)]
    if not metadata:
        return [MediaFolderReader(FileNames(media, with_labels), media, relative_folder)]
    if len({suffix_of(file.name) for file in metadata}) > 1:
        raise JobError(f"source.path: the metadata files differ in format: {[f.name for f in metadata]}.")
    reader, _ = FORMATS[BY_SUFFIX[suffix_of(metadata[0].name)]]
    folders = [file.name.removesuffix(posixpath.basename(file.name)) for file in metadata]
    below = {folder: [file for file in media if file.name.startswith(folder)] for folder in folders}
    nearest = {file.name: folder for folder in sorted(folders, key=len) for file in below[folder]}
    if left_out := [file.name for file in media if file.name not in nearest]:
        raise JobError(f"source.path: no metadata file covers {left_out[0]}. Add one, or narrow the path.")
    covered = {
        folder: [file.name for file in below[folder] if nearest[file.name] == folder] for folder in folders
    }
    return [
        MediaFolderReader(reader(file), below[folder] or media, relative_folder, covered[folder])
        for file, folder in zip(metadata, folders, strict=True)
    ]

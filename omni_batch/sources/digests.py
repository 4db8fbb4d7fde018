"""File hashes, which distinguish an edited file from one that was only touched, copied or appended to."""

from collections.abc import Sequence

from blake3 import blake3

from omni_batch.sources.reader import Reader
from omni_batch.sources.storage import BUFFER_BYTES, StoredFile

# The most that is read just for hashing. It delays the first row by some seconds on a fast disk.
MAX_BYTES = 4 << 30
_OPEN_BYTES = 128 << 10  # opening a file costs about as much as reading this


def is_cheap_to_hash(readers: Sequence[Reader]) -> bool:
    files = [file for reader in readers for file in reader.files]
    return all(file.is_local for file in files) and sum(max(f.size, _OPEN_BYTES) for f in files) <= MAX_BYTES


def content_digest(files: Sequence[StoredFile]) -> str | None:
    """None if there are no files, if one is unreadable, and on the hub, whose fingerprints are hashes."""
    if not files or "hf" in files[0].fs.protocol:
        return None
    whole = blake3()
    try:
        for file in files:
            whole.update(file.name.encode() + _fed(blake3(), file).digest())
    except OSError:
        return None
    return whole.hexdigest(16)


def digest_if_appended(file: StoredFile, size: int, digest: str | None) -> str | None:
    """The file's `content_digest`, if `digest` is that of its first `size` bytes. It is read once."""

    def named(content: blake3) -> str:
        return blake3(file.name.encode() + content.digest()).hexdigest(16)

    if digest is None or named(content := _fed(blake3(), file.part(0, size))) != digest:
        return None
    return named(_fed(content, file.part(size, file.size)))


def _fed(digest: blake3, file: StoredFile) -> blake3:
    with open(file.path, "rb") if file.is_local and file.span is None else file.open() as stored:
        while block := stored.read(BUFFER_BYTES if file.is_local else 8 * BUFFER_BYTES):
            digest.update(block)
    return digest

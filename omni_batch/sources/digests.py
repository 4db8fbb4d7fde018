"""Hashes of local files, by which a file that was only touched or copied is told from an edited one."""

from collections.abc import Sequence

from blake3 import blake3

from omni_batch.sources.reader import Reader
from omni_batch.sources.storage import BUFFER_BYTES

# What may be read only to be hashed: some seconds on a fast disk, before the job's first row.
MAX_BYTES = 4 << 30
_OPEN_BYTES = 128 << 10  # opening a file costs about as much as reading this


def is_cheap_to_hash(readers: Sequence[Reader]) -> bool:
    return sum(max(file.size, _OPEN_BYTES) for reader in readers for file in reader.files) <= MAX_BYTES


def content_digest(reader: Reader) -> str | None:
    """None unless the reader's files are all local and readable."""
    if not reader.files or not all(file.is_local for file in reader.files):
        return None
    whole = blake3()
    for file in reader.files:
        digest = blake3()
        try:
            with open(file.path, "rb") as stored:
                while block := stored.read(BUFFER_BYTES):
                    digest.update(block)
        except OSError:
            return None
        whole.update(file.name.encode() + digest.digest())
    return whole.hexdigest(16)

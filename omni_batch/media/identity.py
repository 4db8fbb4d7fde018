"""Media are known by a hash of their content. A user's own id is checked against that, never trusted."""

import threading
from collections import OrderedDict
from dataclasses import replace

from blake3 import blake3

from omni_batch.errors import RowError
from omni_batch.records import Media, Tensor


def with_content(media: Media, content: bytes | Tensor) -> Media:
    if isinstance(content, Tensor):
        # A separate hash context, so that no crafted file can collide with an array.
        context = f"omni_batch array {content.shape} {content.dtype} {media.rate} {media.is_embedding}"
        digest = blake3(content.data, derive_key_context=context)
    else:
        digest = blake3(content)
    return replace(media, content=content, digest=digest.hexdigest())


def mime_type(media: Media) -> str:
    """For a data URL. Readers tell the format from the content, and check only the kind before the slash."""
    return {"image": "image/png", "audio": "audio/wav", "video": "video/mp4"}[media.modality]


class UuidLedger:
    """The content behind the most recently seen uuids, in about 200 bytes each. Thread-safe."""

    def __init__(self, capacity: int = 100_000) -> None:
        self._capacity = capacity
        self._digests: OrderedDict[int, int] = OrderedDict()
        self._lock = threading.Lock()

    def check(self, media: Media) -> None:
        if media.uuid is None or media.digest is None:
            return
        key, digest = hash((media.modality, media.uuid)), hash(media.digest)
        with self._lock:
            known = self._digests.setdefault(key, digest)
            self._digests.move_to_end(key)
            if len(self._digests) > self._capacity:
                self._digests.popitem(last=False)
        if known != digest:
            raise RowError("read", f"the uuid {media.uuid!r} already names a different {media.modality}.")

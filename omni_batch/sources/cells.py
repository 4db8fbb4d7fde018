"""The Arrow types of the media and tensor cells that sources create."""

import posixpath
from typing import Any

import pyarrow as pa

from omni_batch.records import Modality

MEDIA = pa.struct({"bytes": pa.binary(), "path": pa.string()})
TENSOR = pa.struct({"data": pa.binary(), "shape": pa.list_(pa.int64()), "dtype": pa.string()})

SUFFIXES: dict[Modality, str] = {
    "image": "jpg jpeg jfif png webp gif bmp tif tiff avif heic heif jp2 ppm pgm pbm",
    "audio": "wav flac mp3 ogg oga opus m4a aac aif aiff au wma",
    "video": "mp4 m4v mov mkv webm avi mpg mpeg wmv flv ogv",
}
MODALITIES = {f".{suffix}": modality for modality, listed in SUFFIXES.items() for suffix in listed.split()}


def modality_of(name: str) -> Modality | None:
    return MODALITIES.get(posixpath.splitext(name)[1].lower())


def media_feature(modality: Modality) -> dict[str, Any]:
    """What `datasets` writes for its Image, Audio and Video features."""
    return {"_type": modality.capitalize()}

"""Which input columns hold embedded media or tensors."""

import pyarrow as pa

from omni_batch.arrow import tensors
from omni_batch.arrow.types import nested_types
from omni_batch.config.prompt import PromptConfig
from omni_batch.prompts.requests import ARRAY_KEYS

_BINARY = (pa.binary(), pa.large_binary(), pa.binary_view())
_MAX_SMALL_VECTOR = 16  # boxes and points are lists of vectors too


def heavy_columns(schema: pa.Schema, config: PromptConfig) -> set[str]:
    """Plain bytes and lists of numbers could be anything, so they count only where the prompt says so."""
    embeddings = {config.embeds, *config.image_embeds, *config.audio_embeds, *config.video_embeds}
    media = {*config.images, *config.audio, *config.video}
    heavy = set()
    for field in schema:
        kinds = list(nested_types(field.type))
        has_bytes = any(kind in _BINARY for kind in kinds)
        has_numbers = any(map(tensors.is_number_list, kinds))
        if (
            field.name in embeddings
            or any(map(_is_bulky_type, kinds))
            or (has_bytes and field.name in (*media, config.messages, config.request))
            or (has_numbers and field.name in (*media, *config.additional_information))
            or (field.name == config.request and _has_arrays(field.type))
        ):
            heavy.add(field.name)
    return heavy


def _is_bulky_type(kind: pa.DataType) -> bool:
    if tensors.is_tensor_type(kind):
        return True
    if isinstance(kind, pa.StructType):
        names = {field.name for field in kind}
        return names >= {"bytes", "path"} or names >= {"array", "sampling_rate"}
    return (
        tensors.is_number_list(kind)
        and isinstance(kind.value_type, pa.FixedSizeListType)
        and kind.value_type.list_size > _MAX_SMALL_VECTOR
    )


def _has_arrays(request: pa.DataType) -> bool:
    fields = [field for field in request if field.name in ARRAY_KEYS] if pa.types.is_struct(request) else []
    return any(tensors.is_number_list(kind) for field in fields for kind in nested_types(field.type))

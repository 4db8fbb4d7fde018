"""A key for each row that stands for what it may share with others, made from its cells alone.

Which cells count is a guess from the first rows. A wrong guess costs speed, and changes no prompt.
"""

import os
import re
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from blake3 import blake3

from omni_batch.config.prompt import PromptConfig
from omni_batch.pipeline.order import SHARED_CHARACTERS

KEY_BYTES = 16

_BYTES = pa.large_binary()
_MEDIA_FIELD = re.compile(r"(input_)?(image|audio|video)(s|_url)?|multi_modal_data|url|path|bytes")
_MEDIA_IN_JSON = rb'"(?:image|audio|video|image_url|url|path|data)": ?"([^"]+)'


class Keys:
    """Rows with the same key have the same cells in the `whole` columns, so one row's serve for all."""

    def __init__(
        self, sample: pa.Table, whole: Sequence[str], rest: Callable[[pa.Table], pa.Array] | None = None
    ) -> None:
        self._whole, self._rest = whole, rest
        # The same image often has another path in each row.
        self._by_bytes = {name for name in whole if _has_bytes_field(_array(sample, name))}

    @classmethod
    def guess(
        cls, sample: pa.Table, columns: Sequence[str], prompt: PromptConfig, merges_duplicates: bool
    ) -> Self | None:
        """By media, or else by a long text, or else by the whole prompt. None if nothing can be shared."""
        named = (prompt.images, prompt.audio, prompt.video)
        stored = (prompt.image_embeds, prompt.audio_embeds, prompt.video_embeds)
        media = [name for names in (*named, *stored) for name in names if name in columns]
        cells = {name: _serialised(_array(sample, name)) for name in columns}
        varying = [name for name in columns if _varies(cells[name])]
        # Media that look constant stay in the key, since they may only be in order.
        for count, name in enumerate(media, 1):
            if name in varying:
                return cls(sample, media[:count])
        media = [name for name in media if not sample[name].null_count]
        chat = prompt.messages or prompt.request
        if chat and chat in varying and _varies(_media_parts(_array(sample, chat))):
            head = _head(cells[chat])
            return cls(sample, media, lambda table: _media_or_opening(_array(table, chat), head))
        if varying:
            text = max(varying, key=lambda name: cells[name].nbytes)
            if pc.mean(pc.binary_length(cells[text])).as_py() > (head := _head(cells[text])):
                if len(varying) > 1 and text != chat:  # a document, with its question beside it
                    return cls(sample, [*media, text])
                return cls(sample, media, lambda table: _opening(_array(table, text), head))
        if not merges_duplicates or not columns:
            return cls(sample, media) if media else None
        return cls(sample, [], lambda table: _joined([_serialised(_array(table, n)) for n in columns]))

    def __call__(self, table: pa.Table) -> np.ndarray:
        """Two 64-bit halves for each row, which are 0 if it has nothing to share."""
        arrays = [_array(table, name) for name in self._whole]
        arrays = [
            pc.struct_field(array, "bytes") if name in self._by_bytes else array
            for name, array in zip(self._whole, arrays, strict=True)
        ]
        arrays += [self._rest(table)] if self._rest else []
        is_plain = len(arrays) == 1 and _is_bytes(arrays[0].type)  # which spares a copy of each image
        cells = arrays[0].cast(_BYTES) if is_plain else _joined(list(map(_serialised, arrays)))
        if self._whole:
            keys = _digests(cells)
        else:  # no cell is taken on trust, so a quick hash will do
            hashes = np.fromiter(map(hash, cells.to_numpy(zero_copy_only=False)), np.int64, len(cells))
            keys = np.repeat(hashes.view(np.uint64), 2).reshape(-1, 2)
        keys[arrays[-1].is_null().to_numpy(zero_copy_only=False)] = 0
        return keys

    def without_shared(self, table: pa.Table) -> pa.Table:
        for name in self._whole:
            array, table = _array(table, name), table.drop_columns(name)
            if name in self._by_bytes:
                others = [field.name for field in array.type if field.name != "bytes"]
                rest = pa.StructArray.from_arrays(
                    list(map(array.field, others)), others, mask=array.is_null()
                )
                table = table.append_column(name, rest)
        return table


def with_shared(followers: pa.Table, leaders: pa.Table, places: np.ndarray) -> pa.Table:
    """Undo `Keys.without_shared`, with the cells of the row of `leaders` at each follower's place."""

    def column(field: pa.Field) -> pa.Array | pa.ChunkedArray:
        if field.name not in followers.column_names:
            return leaders[field.name].take(places)
        own = followers[field.name]
        if not pa.types.is_struct(field.type) or own.type.num_fields == field.type.num_fields:
            return own
        shared = pc.struct_field(leaders[field.name], "bytes").take(places)
        children = [
            shared if each.name == "bytes" else pc.struct_field(own, each.name) for each in field.type
        ]
        return pa.StructArray.from_arrays(
            [each.combine_chunks() for each in children],
            fields=list(field.type),
            mask=own.is_null().combine_chunks(),
        )

    return pa.Table.from_arrays(list(map(column, leaders.schema)), schema=leaders.schema)


def _digests(cells: pa.Array) -> np.ndarray:
    _, offsets, data = cells.buffers()
    ends = np.frombuffer(offsets, np.int64, len(cells) + 1, 8 * cells.offset).tolist()
    view = memoryview(data or b"").cast("B")
    digests = bytearray().join([blake3(view[start:stop]).digest(KEY_BYTES) for start, stop in pairwise(ends)])
    return np.frombuffer(digests, np.uint64).reshape(-1, 2)


def _array(table: pa.Table, name: str) -> pa.Array:
    column = table[name]
    return column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()


def _is_bytes(kind: pa.DataType) -> bool:
    return kind in (pa.string(), pa.large_string(), pa.binary(), _BYTES)


def _is_list(kind: pa.DataType) -> bool:
    return isinstance(kind, pa.ListType | pa.LargeListType | pa.FixedSizeListType)


def _has_bytes_field(array: pa.Array) -> bool:
    names = [field.name for field in array.type] if pa.types.is_struct(array.type) else []
    return "bytes" in names and len(names) > 1 and array.field("bytes").null_count < len(array)


def _varies(cells: pa.Array) -> bool:
    return not pc.all(pc.equal(cells, cells[0])).as_py()


def _head(cells: pa.Array) -> int:
    """How much of a text decides its group: what all rows share, and then as much as `order` asks for."""
    usual = cells.filter(pc.greater(pc.binary_length(cells), 1))  # not the nulls
    ends = [end for end in pc.min_max(usual).as_py().values() if end]
    return len(os.path.commonprefix(ends)) + SHARED_CHARACTERS  # noqa: RUF071


def _opening(array: pa.Array, head: int) -> pa.Array:
    return pc.binary_slice(array.cast(_BYTES) if _is_bytes(array.type) else _serialised(array), 0, head)


def _media_or_opening(chats: pa.Array, head: int) -> pa.Array:
    media = _media_parts(chats)
    return pc.if_else(pc.greater(pc.binary_length(media), 0), media, _opening(chats, head))


def _media_parts(array: pa.Array) -> pa.Array:
    """The media that each conversation or request holds or names, end to end."""
    nothing = pa.repeat(_scalar(b""), len(array))
    if isinstance(array, pa.ExtensionArray):
        return _media_parts(array.storage)
    if pa.types.is_struct(array.type):
        found = [
            pc.if_else(child.is_null(), nothing, _serialised(child))
            if _MEDIA_FIELD.fullmatch(field.name)
            else _media_parts(child)
            for field, child in zip(array.type, array.flatten(), strict=True)
        ]
        return _joined([nothing, *found])
    if _is_list(array.type):
        return _items_joined(array, _media_parts)
    if _is_bytes(array.type) and pc.any(pc.match_substring_regex(array, _MEDIA_IN_JSON.decode())).as_py():
        texts = array.cast(_BYTES).to_pylist()
        return pa.array([b"".join(re.findall(_MEDIA_IN_JSON, text or b"")) for text in texts], _BYTES)
    return nothing


def _serialised(array: pa.Array) -> pa.Array:
    """Bytes that differ wherever the cells do. Lengths follow their values, so that openings stay alike."""
    kind = array.type
    if isinstance(array, pa.ExtensionArray):
        return _serialised(array.storage)
    if pa.types.is_dictionary(kind):
        return _serialised(array.dictionary_decode())
    if pa.types.is_map(kind):
        return _serialised(array.cast(pa.list_(pa.struct([kind.key_field, kind.item_field]))))
    if pa.types.is_struct(kind):
        cells = _joined([pa.repeat(_scalar(b""), len(array)), *map(_serialised, array.flatten())])
    elif _is_list(kind) and _are_numbers(items := array.flatten()):
        offsets = pa.py_buffer(_offsets(array) * items.type.byte_width)
        cells = pa.Array.from_buffers(_BYTES, len(array), [None, offsets, pa.py_buffer(items.to_numpy())])
    elif _is_list(kind):
        cells = _items_joined(array, _serialised)
    else:
        is_binary = _is_bytes(kind) or pa.types.is_fixed_size_binary(kind)
        cells = (array if is_binary else array.cast(pa.large_string())).cast(_BYTES)
    lengths = pc.binary_length(cells).cast(pa.large_string()).cast(_BYTES)
    cells = pc.binary_join_element_wise(cells, lengths, _scalar(b":"))
    return pc.if_else(array.is_null(), _scalar(b"!"), cells) if array.null_count else cells


def _are_numbers(items: pa.Array) -> bool:
    return (pa.types.is_integer(items.type) or pa.types.is_floating(items.type)) and not items.null_count


def _offsets(lists: pa.Array) -> np.ndarray:
    """Into `lists.flatten()`."""
    return np.append(0, np.cumsum(pc.list_value_length(lists).fill_null(0).to_numpy(), dtype=np.int64))


def _items_joined(lists: pa.Array, as_bytes: Callable[[pa.Array], pa.Array]) -> pa.Array:
    items = pa.LargeListArray.from_arrays(_offsets(lists), as_bytes(lists.flatten()))
    return pc.binary_join(items, _scalar(b""))


def _joined(arrays: list[pa.Array]) -> pa.Array:
    return arrays[0] if len(arrays) == 1 else pc.binary_join_element_wise(*arrays, _scalar(b""))


def _scalar(value: bytes) -> pa.Scalar:
    return pa.scalar(value, _BYTES)

"""Which rows need computing, and in what order: each request once, and next to those it shares work with."""

import math
import os
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from itertools import count, groupby, pairwise
from typing import Any, NamedTuple

import msgspec
import numpy as np
import pyarrow as pa
from blake3 import blake3

from omni_batch.config import Stage
from omni_batch.errors import RowError
from omni_batch.records import Media, Prompt

# Prompts that agree for this many characters, beyond what all prompts share, are run together.
SHARED_CHARACTERS = 256
# The groups at a block's end that go longest first: several times what an engine holds.
TAIL_GROUPS = 4096
# What the Python objects of a row take, apart from its text and media.
ROW_OVERHEAD_BYTES = 800
# Arrow cannot join more than 2 GB of a column into one array.
MAX_CARRIED_BYTES = 1 << 30
# A batch goes to one render process. Larger ones cost less to send; smaller ones spread more evenly.
BATCH_REQUESTS, BATCH_BYTES = 64, 256 << 10
# A block's memory is freed in this many steps, each of this many bytes or more, as its requests leave.
SECTIONS, SECTION_BYTES = 32, 1 << 20

_request_ids = count()

# Called before each read, with the block that is filling. It may wait, to hold the reading back.
Pace = Callable[["Block"], None]


@dataclass(slots=True, eq=False)
class Request:
    """One request, and the rows that wait for its answer."""

    prompt: Prompt | RowError
    positions: list[int]  # of those rows: in their block, then in `carried`
    digest: str = ""
    num_bytes: int = 0
    carried: pa.Table = (
        None  # shared by a batch, so that one slow request does not hold on to its whole block
    )
    id: int = field(default_factory=_request_ids.__next__)
    result_bytes: int = 0  # in memory, once there is a result
    affinity: int = 0  # as a `Work` has it

    @property
    def valid_prompt(self) -> Prompt:
        """The prompt of a request that is known not to have failed."""
        assert isinstance(self.prompt, Prompt)
        return self.prompt


def request_digest(prompt: Prompt, salt: bytes) -> tuple[str, int]:
    """A hash of all that decides the answer, and the prompt's size without its media."""
    media = [(each.modality, each.digest or each.location, each.is_embedding) for each in prompt.media]
    parts = (prompt.messages, prompt.text, prompt.token_ids, prompt.embeds, prompt.text_pair, media)
    options = (prompt.tools, prompt.chat_template_kwargs, prompt.sampling, prompt.adapter, prompt.extras)
    # Later fields are left out where they are unset, so that stored hashes stay valid.
    later: tuple[Any, ...] = () if prompt.continuations is None else (prompt.continuations,)
    if prompt.tool_use or prompt.speech or prompt.inputs:
        later += (prompt.tool_use, prompt.speech, prompt.inputs)
    encoded = msgspec.msgpack.encode((parts, options, *later), enc_hook=repr)
    digest = blake3(salt).update(encoded).hexdigest(16)
    if prompt.graded_on:  # the first half stays that of the prompt alone, which is all that an export knows
        digest = digest[:16] + blake3((digest + prompt.graded_on).encode()).hexdigest(8)
    return digest, len(encoded)


def sampling_option(stage: Stage, prompt: Prompt | RowError, key: str, default: Any = None) -> Any:
    own = prompt.sampling if isinstance(prompt, Prompt) else None
    return own[key] if own and key in own else stage.sampling.get(key, default)


def is_deterministic(stage: Stage, prompt: Prompt) -> bool:
    temperature = sampling_option(stage, prompt, "temperature", 0 if stage.prompt.transcribes else None)
    on_retry = stage.retry.sampling.get("temperature", 0) if stage.retry else 0
    return not stage.kind.generates or temperature == on_retry == 0


def held_bytes(requests: list[Request], carried: pa.Table) -> int:
    """The memory that these requests keep alive."""
    prompts = (request.prompt for request in requests if isinstance(request.prompt, Prompt))
    media = {id(each): each for prompt in prompts for each in prompt.media}
    return (
        sum(request.num_bytes + ROW_OVERHEAD_BYTES for request in requests)
        + sum(each.num_bytes for each in media.values())
        + table_bytes(carried)
    )


def table_bytes(taken: pa.Table) -> int:
    """Without dictionaries, which all the tables that were taken from one share."""
    return sum(
        each.get_total_buffer_size() for each in taken.columns if not pa.types.is_dictionary(each.type)
    )


class _Section(NamedTuple):
    batches: deque[list[Request]]
    carried: pa.Table  # in the order of the batches
    weight: int


class Block:
    """One lookahead of rows, still undecoded."""

    def __init__(self, stage: Stage, salt: bytes) -> None:
        self._stage, self._salt = stage, salt
        self._tables: list[pa.Table] = []
        self._requests: list[Request] = []
        self._by_digest: dict[str, Request] = {}
        self._media: dict[Media, Media] = {}
        self._sections: deque[_Section] = deque()
        self.num_rows = self.num_bytes = self.carried_bytes = 0
        self.share_left = 1.0

    def add(self, carried: pa.Table, prompts: list[Prompt | RowError]) -> None:
        for position, prompt in enumerate(prompts, self.num_rows):
            if isinstance(prompt, RowError):
                self._requests.append(Request(prompt, [position]))
                continue
            try:
                digest, size = request_digest(prompt, self._salt)
            except (OverflowError, UnicodeError) as error:
                self._requests.append(
                    Request(RowError("template", f"a value cannot be sent: {error}"), [position])
                )
                continue
            if twin := self._by_digest.get(digest):
                twin.positions.append(position)
                continue
            request = Request(self._with_shared_media(prompt), [position], digest, size)
            self._requests.append(request)
            self.num_bytes += 2 * size  # once more for the key that it is sorted by
            if is_deterministic(self._stage, prompt):
                self._by_digest[digest] = request
        self._tables.append(carried)
        self.num_rows += len(prompts)
        self.carried_bytes += carried.nbytes
        self.num_bytes += carried.nbytes + ROW_OVERHEAD_BYTES * len(prompts)

    def arrange(self) -> None:
        """Fix the order of the requests. Nothing is added after this."""
        batches = list(_batched(_ordered_groups(self._stage, self._requests)))
        carried, self._tables = pa.concat_tables(self._tables).combine_chunks(), []
        self._requests, self._by_digest, self._media = [], {}, {}
        sections = min(SECTIONS, self.num_bytes // SECTION_BYTES + 1, len(batches))
        for start, stop in pairwise(np.linspace(0, len(batches), sections + 1).astype(int).tolist()):
            requests = [request for batch in batches[start:stop] for request in batch]
            rows = carried.take(
                np.array([position for request in requests for position in request.positions], int)
            )
            self._sections.append(_Section(deque(batches[start:stop]), rows, held_bytes(requests, rows)))

    def batches(self) -> Iterator[list[Request]]:
        """The block lets go of its rows as their batches leave, and `num_bytes` falls to 0."""
        while self._sections:
            share = self._sections[0].weight / sum(section.weight for section in self._sections)
            yield from self._leaving(self._sections.popleft())
            self.num_bytes -= round(self.num_bytes * share)

    def _leaving(self, section: _Section) -> Iterator[list[Request]]:
        start = 0
        while section.batches:
            batch = section.batches.popleft()
            stop = start + sum(len(request.positions) for request in batch)
            carried = section.carried.take(np.arange(start, stop))  # a slice would keep the section alive
            self.share_left -= len(carried) / self.num_rows
            start, places = stop, count()
            for request in batch:
                request.carried, request.positions = carried, [next(places) for _ in request.positions]
            yield batch

    def _with_shared_media(self, prompt: Prompt) -> Prompt:
        """Hold the bytes of a repeated item once."""
        if not prompt.media:
            return prompt
        for media in prompt.media:
            if (key := replace(media, content=None)) not in self._media:
                self._media[key] = media
                self.num_bytes += media.num_bytes
        return replace(prompt, media=tuple(self._media[replace(each, content=None)] for each in prompt.media))


def blocks(
    inputs: Iterable[tuple[pa.Table, list[Prompt | RowError]]],
    stage: Stage,
    salt: bytes,
    max_rows: int,
    max_bytes: int,
    pace: Pace = lambda block: None,
) -> Iterator[Block]:
    block = Block(stage, salt)
    for carried, prompts in inputs:
        if block.num_rows and block.carried_bytes + carried.nbytes > MAX_CARRIED_BYTES:
            block.arrange()
            yield block
            block = Block(stage, salt)
        block.add(carried, prompts)
        del carried, prompts  # or they would stay in memory while reading waits
        if block.num_rows >= max_rows or block.num_bytes >= max_bytes:
            block.arrange()
            yield block
            block = Block(stage, salt)
        pace(block)
    if block.num_rows:
        block.arrange()
        yield block


def _ordered_groups(stage: Stage, requests: list[Request]) -> list[list[Request]]:
    """Groups stay in the order of their first rows, but for priorities and long requests."""

    def urgency(group: list[Request]) -> tuple[int, float]:
        limits = (sampling_option(stage, request.prompt, "max_tokens") for request in group)
        longest = max(limit if isinstance(limit, int) else math.inf for limit in limits)
        return group[0].valid_prompt.priority, -longest

    groups = _sharing_work([request for request in requests if isinstance(request.prompt, Prompt)])
    groups.sort(key=urgency)
    groups[-TAIL_GROUPS:] = sorted(groups[-TAIL_GROUPS:], key=lambda g: (urgency(g), -len(_text(g[0]))))
    return [[request] for request in requests if isinstance(request.prompt, RowError)] + groups


def _sharing_work(requests: list[Request]) -> list[list[Request]]:
    """Requests by the media or opening that they share, each after the one with which it shares the most."""
    texts = list(map(_text, requests))
    uses = Counter(_name(media) for request in requests for media in request.valid_prompt.media)
    head = len(os.path.commonprefix(texts)) + SHARED_CHARACTERS  # noqa: RUF071
    groups: dict[tuple[Any, ...], list[Request]] = {}
    for request, text in zip(requests, texts, strict=True):
        prompt = request.valid_prompt
        shared = [name for name in map(_name, prompt.media) if uses[name] > 1] if prompt.media else None
        key = (prompt.priority, prompt.adapter, *(shared or [text[:head]]))
        groups.setdefault(key, []).append(request)
    for key, group in groups.items():
        if len(group) > 1:
            group.sort(key=_text)
            affinity = hash(key)
            for request in group:
                request.affinity = affinity
    return list(groups.values())


def _name(media: Media) -> str:
    return media.digest or media.location or ""


def _text(request: Request) -> str:
    """A text that two prompts share for about as far as they share tokens."""
    prompt = request.valid_prompt
    names = map(_name, prompt.media)
    if prompt.messages is None:
        tokens = "".join(chr(token % 0xD000) * 4 for token in prompt.token_ids or ())
        first = prompt.inputs[0].get("text", "") if prompt.inputs else ""
        return "".join(names) + (prompt.text or tokens or first)
    pieces = []
    for message in prompt.messages:
        if isinstance(content := message.get("content") or "", str):
            pieces.append(content)
        else:
            pieces += [part["text"] if "text" in part else next(names, "") for part in content]
    return "\n".join(pieces)


def rebatched(requests: list[Request]) -> Iterator[list[Request]]:
    """Requests that are sent again, in batches no larger than the first time."""

    def media(request: Request) -> list[str]:
        return list(map(_name, request.prompt.media[:1])) if isinstance(request.prompt, Prompt) else []

    return _batched(list(group) for _, group in groupby(requests, media))


def _batched(groups: Iterable[list[Request]]) -> Iterator[list[Request]]:
    """A group stays in one batch where it fits, so that one process decodes its media, once."""
    batch: list[Request] = []
    size = 0
    for group in groups:
        if batch and len(batch) + len(group) > BATCH_REQUESTS:
            yield batch
            batch, size = [], 0
        has_media = False
        for request in group:
            batch.append(request)
            size += request.num_bytes
            has_media = has_media or (isinstance(request.prompt, Prompt) and bool(request.prompt.media))
            if len(batch) >= BATCH_REQUESTS or size >= BATCH_BYTES:
                yield batch
                batch, size = [], 0
        if batch and has_media:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch

"""Embeddings gathered inside the model's process as its steps go. Plain torch: it knows nothing of vLLM."""

from collections import OrderedDict, deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch

from omni_batch.columns.embeddings import travels_as_bfloat16
from omni_batch.config import Embedding

KEEP_STATES = "omni_batch_keep_states"  # in a request's extra_args: hold each output position's state

# Pooled encoder outputs to remember for rows whose media a prefix-cache hit covers.
REMEMBERED_ITEMS = 2048

# A copy to the host has arrived this many steps later: the engine has waited for a later step's tokens.
STEPS_TO_ARRIVE = 16

# Rows of a request's slot. The engine may compute one position past a request's end before it learns of
# that end, so the latest two are held, by the parity of their position.
PROMPT_SUM, OUTPUT_SUM, PROMPT_LAST, LATEST = 0, 1, 2, 3
SLOT_ROWS = 5

# A step: (request id, first position, positions), in the order of the rows of its states.
Batch = Sequence[tuple[str, int, int]]
Captured = tuple[int, bytes, int]  # positions it stands for, bytes, width


@dataclass
class Track:
    """What is known of one request."""

    slot: int
    prompt_length: int
    keeps_output: bool
    media: list[str]
    blocks: list[int] = field(default_factory=list)  # of the KV cache, in order
    seen: int = 0  # positions accounted for; after a preemption the engine computes them again
    whole: bool = True  # no needed position was skipped
    prompt_states: list[torch.Tensor] = field(default_factory=list)
    output_states: list[torch.Tensor] = field(default_factory=list)
    encoded: dict[str, dict[str, torch.Tensor]] = field(default_factory=dict)  # by item, then by pool


@dataclass(frozen=True)
class BlockLayout:
    count: int
    size: int


@dataclass(frozen=True)
class Capacity:
    """The most that an engine can ask of a capture."""

    requests: int  # running, or finished and not yet taken
    step_positions: int
    state_bytes: int  # of one number in the model's own type

    def device_bytes(self, columns: int, blocks: int) -> int:
        """Of the slots and their copy in `take`, a step's states in both types, and the blocks' sums."""
        step = self.step_positions * (2 * self.state_bytes + 2 * 4)
        return columns * (2 * 4 * SLOT_ROWS * (self.requests + 1) + step + 4 * blocks)


class Capture:
    """Sums stay on the device, and nothing here waits for it until `take`.

    A prefix-cache hit computes no states. So each block of the KV cache gets a companion, the sum of its
    positions' states, and a request that starts from cached blocks starts from their sums.
    """

    def __init__(
        self,
        wanted: Mapping[str, Embedding],
        width: int,
        device: torch.device,
        blocks: BlockLayout | None,
        requests: int = 0,
    ) -> None:
        """`wanted` has layers counted from 0. `blocks` is None if a hit's blocks may not all be local."""
        self._wanted, self._width, self._device = wanted, width, device
        hidden = [each for each in wanted.values() if each.of == "hidden"]
        self.layers = sorted({layer for each in hidden for layer in each.layers})
        self._pools: set[str] = {each.pool for each in wanted.values() if each.of == "encoder"}
        prompt_pools = {each.pool for each in hidden if each.span != "output"}
        self._keeps_prompt = "none" in prompt_pools
        self._keeps_output = any(each.pool == "none" and each.span != "prompt" for each in hidden)
        self._uses_output = any(each.span != "prompt" for each in hidden)
        self._sums_prompt = "mean" in prompt_pools
        self._layout = blocks if self._sums_prompt and not self._keeps_prompt else None
        columns = len(self.layers) * width
        self._block_sums = torch.zeros(self._layout.count if self._layout else 0, columns, device=device)
        self._block_fill = np.zeros(len(self._block_sums), np.int64)  # positions in each sum
        self._slots = torch.zeros(1 + requests, SLOT_ROWS, columns, device=device)
        self._free = list(range(requests, 0, -1))  # slot 0 takes what is not wanted
        self._remembered: OrderedDict[str, dict[str, torch.Tensor]] = OrderedDict()
        self._views: deque[list[tuple[list[torch.Tensor], int]]] = deque()  # by step
        self.tracks: dict[str, Track] = {}

    @property
    def allows_prefix_hits(self) -> bool:
        needs_prompt = self._keeps_prompt or (self._sums_prompt and self._layout is None)
        return not needs_prompt and "none" not in self._pools

    def admit(self, request_id: str, prompt_length: int, media: list[str], keep_states: bool) -> Track:
        if request_id not in self.tracks:  # a preempted request may be announced again
            if not self._free:
                self._free = list(range(len(self._slots), 2 * len(self._slots)))
                self._slots = torch.cat([self._slots, torch.zeros_like(self._slots)])
            keeps = self._keeps_output or (keep_states and self._uses_output)
            self.tracks[request_id] = Track(
                self._free.pop(), prompt_length, keeps, media if self._pools else []
            )
        return self.tracks[request_id]

    def record_media(self, request_ids: Sequence[str], lookup: Callable[[str], torch.Tensor | None]) -> None:
        for track in map(self.tracks.__getitem__, request_ids) if self._pools else ():
            for item in track.media:
                if item not in track.encoded and (pooled := self._encoded(item, lookup)) is not None:
                    track.encoded[item] = pooled

    def record_states(self, batch: Batch, layers: Sequence[torch.Tensor]) -> None:
        tracks = [self.tracks[request_id] for request_id, _, _ in batch]
        starts, counts = (np.array([entry[column] for entry in batch]) for column in (1, 2))
        total = int(counts.sum())
        states = torch.cat([layer[:total] for layer in layers], 1) if len(layers) > 1 else layers[0][:total]
        floats = states.float()
        if self._layout:  # first, because a request can hit blocks that this very step fills
            self._add_to_blocks(tracks, starts, counts, floats)
        for track, start in zip(tracks, starts.tolist(), strict=True):
            if start > track.seen:
                self._catch_up(track, start)

        facts = np.array([(t.slot, t.prompt_length, t.seen, t.keeps_output) for t in tracks])
        slot, prompt_length, seen, keeps_output = np.repeat(facts, counts, 0).T
        position = np.repeat(starts + counts - counts.cumsum(), counts) + np.arange(total)
        fresh, is_output = position >= seen, position >= prompt_length
        rows = self._slots.view(-1, floats.shape[1])
        rows.index_add_(0, self._index(np.where(fresh, slot * SLOT_ROWS + is_output, 0)), floats)
        recent = is_output & (position >= np.repeat(starts + counts, counts) - 2)
        marked = np.flatnonzero(fresh & (recent | (position == prompt_length - 1)))
        row = slot * SLOT_ROWS + np.where(is_output, LATEST + position % 2, PROMPT_LAST)
        rows.index_copy_(0, self._index(row[marked]), floats.index_select(0, self._index(marked)))

        kept = fresh & np.where(is_output, keeps_output.astype(bool), self._keeps_prompt)
        if kept.any():
            self._keep(tracks, states, kept, np.repeat(np.arange(len(tracks)), counts) * 2 + is_output)
        for track, end in zip(tracks, (starts + counts).tolist(), strict=True):
            track.seen = max(track.seen, end)

    def take(self, spans: Sequence[tuple[str, int, int]]) -> list[dict[str, list[Captured]] | None]:
        """Finish requests, given as (id, prompt positions, output positions), and forget them.

        None stands for a request whose states do not line up with those counts.
        """
        tracks = [self.tracks.pop(request_id, None) for request_id, _, _ in spans]
        slots = self._index(np.array([track.slot if track else 0 for track in tracks]))
        rows = self._slots[slots].cpu()
        if self._device.type != "cpu":
            torch.accelerator.current_stream().synchronize()  # for the copies that `_to_host` began
        self._slots.index_fill_(0, slots, 0)
        self._free += [track.slot for track in tracks if track]
        return [
            self._finish(track, row, outputs) if track and self._lines_up(track, prompt, outputs) else None
            for track, row, (_, prompt, outputs) in zip(tracks, rows, spans, strict=True)
        ]

    def _add_to_blocks(
        self, tracks: list[Track], starts: np.ndarray, counts: np.ndarray, floats: torch.Tensor
    ) -> None:
        assert self._layout is not None
        size = self._layout.size
        blocks, lengths, begun = [], [], []
        for track, start, end in zip(tracks, starts.tolist(), (starts + counts).tolist(), strict=True):
            for first in range(start - start % size, end, size):
                blocks.append(track.blocks[first // size])
                lengths.append(min(first + size, end) - max(first, start))
                if first >= start:
                    begun.append(blocks[-1])
        self._block_fill[begun] = 0
        np.add.at(self._block_fill, blocks, lengths)
        self._block_sums.index_fill_(0, self._index(np.array(begun)), 0)
        self._block_sums.index_add_(0, self._index(np.repeat(blocks, lengths)), floats)

    def _catch_up(self, track: Track, start: int) -> None:
        """The positions before `start` came from the prefix cache."""
        if start >= track.prompt_length or self._keeps_prompt:
            track.whole = False
        elif self._layout:
            cached = np.array(track.blocks[: start // self._layout.size], np.int64)
            track.whole &= bool(self._block_fill[cached].sum() == start)
            self._slots[track.slot, PROMPT_SUM] = self._block_sums[self._index(cached)].sum(0)
        elif self._sums_prompt:
            track.whole = False

    def _keep(self, tracks: list[Track], states: torch.Tensor, kept: np.ndarray, owner: np.ndarray) -> None:
        copied = self._to_host(states.index_select(0, self._index(np.flatnonzero(kept))))
        owners, lengths = np.unique(owner[kept], return_counts=True)
        self._views.append([])
        for key, part in zip(owners.tolist(), copied.split(lengths.tolist()), strict=True):
            track = tracks[key // 2]
            parts = track.output_states if key % 2 else track.prompt_states
            self._views[-1].append((parts, len(parts)))
            parts.append(part)
        # A view holds its whole step's states, so one long request would hold every other request's.
        for parts, place in self._views.popleft() if len(self._views) > STEPS_TO_ARRIVE else ():
            parts[place] = parts[place].clone()

    def _encoded(
        self, item: str, lookup: Callable[[str], torch.Tensor | None]
    ) -> dict[str, torch.Tensor] | None:
        if item in self._remembered:
            self._remembered.move_to_end(item)
            return self._remembered[item]
        if (output := lookup(item)) is None:
            return None
        pooled = {pool: self._to_host(_pooled(output.flatten(0, -2), pool).clone()) for pool in self._pools}
        if "none" not in self._pools:
            self._remembered[item] = pooled
            if len(self._remembered) > REMEMBERED_ITEMS:
                self._remembered.popitem(last=False)
        return pooled

    def _lines_up(self, track: Track, prompt: int, outputs: int) -> bool:
        if any(item not in track.encoded for item in track.media):
            return False
        if not self.layers:
            return True
        extra = track.seen - prompt - outputs
        reachable = extra <= 1 or track.keeps_output or not self._uses_output
        return track.whole and track.prompt_length == prompt and extra >= 0 and reachable

    def _finish(self, track: Track, row: torch.Tensor, outputs: int) -> dict[str, list[Captured]]:
        prompt, end = track.prompt_length, track.prompt_length + outputs
        none = row[:0]
        prompt_states = torch.cat(track.prompt_states) if track.prompt_states else none
        output_states = torch.cat(track.output_states)[:outputs] if track.output_states else none
        if track.keeps_output:
            output_sum, output_last = output_states.float().sum(0), output_states[-1:]
        else:
            output_sum = row[OUTPUT_SUM] - (row[LATEST + end % 2] if track.seen > end else 0)
            output_last = row[LATEST + (end - 1) % 2]

        found: dict[str, list[Captured]] = {}
        for name, each in self._wanted.items():
            if each.of == "encoder":
                found[name] = [_captured(1, track.encoded[item][each.pool], each) for item in track.media]
                continue
            with_prompt, with_output = each.span != "output", each.span != "prompt" and outputs > 0
            count = prompt * with_prompt + outputs * with_output
            if each.pool == "last":
                value = output_last if with_output else row[PROMPT_LAST]
            elif each.pool == "mean":
                sums = [row[PROMPT_SUM]] * with_prompt + [output_sum] * with_output
                value = sum(sums, torch.zeros_like(row[0])) / max(count, 1)
            else:
                parts = [prompt_states] * with_prompt + [output_states] * with_output
                value = parts[0] if len(parts) == 1 else torch.cat(parts or [none])
            if each.layers != self.layers:
                layers = value.split(self._width, -1)
                value = torch.cat([layers[self.layers.index(layer)] for layer in each.layers], -1)
            found[name] = [_captured(count, value, each)]
        return found

    def _index(self, values: np.ndarray) -> torch.Tensor:
        return index_on(self._device, values)

    def _to_host(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.to("cpu", non_blocking=True)


def index_on(device: torch.device, values: np.ndarray) -> torch.Tensor:
    index = torch.from_numpy(values.astype(np.int64))
    # A copy from unpinned memory would wait for the device.
    return index if device.type == "cpu" else index.pin_memory().to(device, non_blocking=True)


def _pooled(positions: torch.Tensor, pool: str) -> torch.Tensor:
    if pool == "mean":
        return positions.mean(0, dtype=torch.float32)
    return positions[-1] if pool == "last" else positions


def _captured(count: int, value: torch.Tensor, embedding: Embedding) -> Captured:
    sent = value.bfloat16().view(torch.uint16) if travels_as_bfloat16(embedding) else value.float()
    return count, sent.numpy().tobytes(), value.shape[-1]

"""Logprobs of given tokens, from the final states as the model's steps go. Plain torch, like capture."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch

from omni_batch.engine.capture import Batch, index_on

TARGETS = "omni_batch_targets"  # in a request's extra_args: what `pack_targets` returns
SCORES = "omni_batch_scores"  # among a request's captured values: what `Scores.unpack` takes

# Logits in one slice. With 150,000 tokens that is 220 rows, about where a GPU's product stops waiting for
# the head's weights.
SLICE_NUMBERS = 1 << 25
# The logits of each rank and gathered, their float32 copy, and their logprobs.
BYTES_A_NUMBER = 12
# A CPU's softmax is seven times as fast over so few rows that they stay in its cache.
CPU_ROWS = 8
# For top-k, the vocabulary is searched in groups of this many tokens.
GROUP = 32

# States and an adapter's id, or 0, to logits. With tensor parallelism only rank 0 need get any.
Logits = Callable[[torch.Tensor, int], torch.Tensor | None]


def pack_targets(positions: Sequence[int] | np.ndarray, tokens: Sequence[int] | np.ndarray) -> bytes:
    """Each token is scored by the state at its position. Choices give one position several tokens."""
    return np.array([positions, tokens], np.int32).tobytes()


def unpack_targets(packed: bytes) -> np.ndarray:
    return np.frombuffer(packed, np.int32).reshape(2, -1)


def cache_hit_limit(packed: bytes) -> int:
    """How many positions may come from the prefix cache, which computes no states."""
    return int(unpack_targets(packed)[0].min(initial=np.iinfo(np.int32).max))


def scoring_bytes(vocabulary: int) -> int:
    return BYTES_A_NUMBER * max(SLICE_NUMBERS, vocabulary)


class Scores(NamedTuple):
    """A row for each target."""

    logprobs: np.ndarray
    top_token_ids: np.ndarray
    top_logprobs: np.ndarray

    @classmethod
    def unpack(cls, requests: Sequence[Sequence[bytes]], top_k: int) -> Scores:
        """Those of several requests, one after another."""
        own, ids, top = (b"".join(parts) for parts in zip(*requests, strict=True))
        logprobs = np.frombuffer(own, np.float32)
        shape = (len(logprobs), top_k)
        return cls(
            logprobs,
            np.frombuffer(ids, np.int32).reshape(shape),
            np.frombuffer(top, np.float32).reshape(shape),
        )


@dataclass
class _Track:
    positions: np.ndarray
    tokens: np.ndarray
    adapter: int
    pending: np.ndarray  # by target; a preempted request computes its positions again
    # For each step: which targets, that step's results, and where in those the targets start.
    found: list[tuple[np.ndarray, list[torch.Tensor], int]] = field(default_factory=list)


class Scorer:
    """Nothing here waits for the device until `take`.

    Every tensor-parallel rank must run it, since each holds a part of the head. One of them keeps the scores.
    """

    def __init__(
        self, logits: Logits, vocabulary: int, top_k: int, device: torch.device, keeps: bool
    ) -> None:
        self._logits, self._top_k, self._device, self._keeps = logits, top_k, device, keeps
        self._slice_rows = max(SLICE_NUMBERS // vocabulary, 1)
        self._tracks: dict[str, _Track] = {}

    def admit(self, request_id: str, targets: bytes, adapter: int) -> None:
        if request_id not in self._tracks:  # a preempted request may be announced again
            positions, tokens = unpack_targets(targets)
            self._tracks[request_id] = _Track(positions, tokens, adapter, np.ones(len(tokens), bool))

    def record(self, batch: Batch, states: torch.Tensor) -> None:
        due, first_row = defaultdict(list), 0
        for request_id, start, count in batch:
            track = self._tracks[request_id]
            now = np.flatnonzero(
                track.pending & (track.positions >= start) & (track.positions < start + count)
            )
            if len(now):
                track.pending[now] = False
                due[track.adapter].append((track, now, track.positions[now] + first_row - start))
            first_row += count
        for adapter, entries in sorted(due.items()):
            rows = np.concatenate([rows for _, _, rows in entries])
            tokens = np.concatenate([track.tokens[now] for track, now, _ in entries])
            results, offset = self._scored(states, rows, tokens, adapter), 0
            for track, now, _ in entries if self._keeps else ():
                track.found.append((now, results, offset))
                offset += len(now)

    def take(self, request_ids: Sequence[str]) -> list[list[bytes] | None]:
        """Finish requests and forget them. None stands for one that had a needed position skipped."""
        if self._keeps and self._device.type != "cpu":
            torch.accelerator.current_stream().synchronize()  # for the copies that `_scored` began
        tracks = [self._tracks.pop(request_id, None) for request_id in request_ids]
        return [_packed(t) if self._keeps and t and not t.pending.any() else None for t in tracks]

    def _scored(
        self, states: torch.Tensor, rows: np.ndarray, tokens: np.ndarray, adapter: int
    ) -> list[torch.Tensor]:
        """The fields of `Scores`, on their way to the host."""
        distinct, place = np.unique(rows, return_inverse=True)
        order = np.argsort(place, kind="stable")
        bounds = np.searchsorted(
            place[order], np.arange(0, len(distinct) + self._slice_rows, self._slice_rows)
        )
        inputs = index_on(self._device, distinct)
        targets = index_on(self._device, np.stack([place[order] % self._slice_rows, tokens[order]]))
        slices = [
            self._slice(states.index_select(0, chosen), own[0], own[1], adapter)
            for chosen, own in zip(
                inputs.split(self._slice_rows), targets.split(np.diff(bounds).tolist(), 1), strict=True
            )
        ]
        restore = index_on(self._device, np.argsort(order))
        return [torch.cat(parts)[restore].to("cpu", non_blocking=True) for parts in zip(*slices, strict=True)]

    def _slice(
        self, states: torch.Tensor, rows: torch.Tensor, tokens: torch.Tensor, adapter: int
    ) -> list[torch.Tensor]:
        logits = self._logits(states, adapter)
        if logits is None or not self._keeps:
            return []
        top, ids = likeliest(logits, max(self._top_k, 1))
        step = CPU_ROWS if self._device.type == "cpu" else len(logits)
        best = [
            part.log_softmax(-1, dtype=torch.float32).gather(1, own)
            for part, own in zip(logits.split(step), ids[:, :1].split(step), strict=True)
        ]
        shift = (torch.cat(best) - top[:, :1])[rows]  # from a row's logits to its logprobs
        # A tokenizer can have more tokens than the head, and an index out of range would kill a GPU's engine.
        last = logits.shape[1] - 1
        own = (logits[rows, tokens.clamp(max=last)] + shift[:, 0]).masked_fill_(tokens > last, torch.nan)
        return [own, ids[rows, : self._top_k].int(), top[rows, : self._top_k] + shift]


def likeliest(logits: torch.Tensor, k: int) -> tuple[torch.Tensor, torch.Tensor]:
    """As `topk`, which is slow over a whole vocabulary. The top k lie in the k groups with the best tops."""
    rows, size = logits.shape
    groups = size // GROUP
    if not 0 < 4 * k <= groups:
        return tuple(logits.topk(k))
    best = logits[:, : groups * GROUP].view(rows, GROUP, groups).amax(1).topk(k, sorted=False).indices
    members = torch.arange(0, groups * GROUP, groups, device=logits.device)
    rest = torch.arange(groups * GROUP, size, device=logits.device)
    candidates = torch.cat([(best[:, :, None] + members).flatten(1), rest.expand(rows, -1)], 1)
    top, places = logits.gather(1, candidates).topk(k)
    return top, candidates.gather(1, places)


def _packed(track: _Track) -> list[bytes]:
    if not track.found:
        return [b""] * len(Scores._fields)
    order = np.argsort(np.concatenate([now for now, _, _ in track.found]))
    steps = [
        [each.numpy()[start : start + len(now)] for each in results] for now, results, start in track.found
    ]
    return [np.concatenate(parts)[order].tobytes() for parts in zip(*steps, strict=True)]

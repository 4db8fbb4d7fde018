"""Capture's bookkeeping against a simulated scheduler, where every position's true state is known."""

import hashlib
import random
from dataclasses import dataclass, field

import numpy as np
import pytest
import torch

from omni_batch.config import Embedding
from omni_batch.engine.capture import BlockLayout, Capacity, Capture
from tests.reference import expected_embedding

WIDTH, BLOCK, BLOCKS = 3, 4, 24
DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


def true_states(tokens):
    """As in a causal model, a position's state depends on all the tokens up to it."""
    digests = [hashlib.md5(bytes(tokens[: end + 1])).digest()[:WIDTH] for end in range(len(tokens))]
    return np.array([list(each) for each in digests], np.float32)


@dataclass
class Simulated:
    name: str
    tokens: list
    prompt: int
    outputs: int  # positions wanted; any tokens after them are computed before the engine learns to stop
    keep: bool
    computed: int = 0
    reached: int = 0
    blocks: list = field(default_factory=list)


class Cache:
    """Blocks shared by prefix, cached as soon as they are scheduled, and reused oldest first."""

    def __init__(self):
        self.free, self.users, self.contents = list(range(BLOCKS)), [0] * BLOCKS, {}

    def hit(self, request):
        known = {prefix: block for block, prefix in self.contents.items()}
        limit = max(request.prompt, request.reached + 1) - 1
        while request.computed + BLOCK <= limit and (
            (block := known.get(tuple(request.tokens[: request.computed + BLOCK]))) is not None
        ):
            self._use(request, block)
            request.computed += BLOCK

    def extend(self, request, end):
        if -(-end // BLOCK) - len(request.blocks) > len(self.free):
            return False
        while len(request.blocks) * BLOCK < end:
            self.contents.pop(self.free[0], None)
            self._use(request, self.free[0])
        for index in range(end // BLOCK):
            self.contents[request.blocks[index]] = tuple(request.tokens[: (index + 1) * BLOCK])
        return True

    def release(self, request):
        for block in reversed(request.blocks):
            self.users[block] -= 1
            self.free += [] if self.users[block] else [block]
        request.blocks, request.computed = [], 0

    def _use(self, request, block):
        self.free = [each for each in self.free if each != block]
        self.users[block] += 1
        request.blocks.append(block)


def random_request(rng, name):
    prompt = [rng.randrange(2)] * rng.randrange(1, 12) + [rng.randrange(3) for _ in range(rng.randrange(4))]
    outputs, keep = rng.randrange(7), rng.random() < 0.3
    extra = rng.randrange(5 if keep else 2)
    return Simulated(
        name, prompt + [rng.randrange(2) for _ in range(outputs + extra)], len(prompt), outputs, keep
    )


@pytest.mark.parametrize("seed", range(30))
def test_any_schedule_gives_the_true_embeddings(seed):
    rng = random.Random(seed)
    kinds = [(span, pool) for span in ("prompt", "output", "all") for pool in ("mean", "last", "none")]
    wanted = {f"{s}_{p}": Embedding(span=s, pool=p, layer=0) for s, p in rng.sample(kinds, rng.randint(1, 3))}
    capture = Capture(wanted, WIDTH, DEVICE, BlockLayout(BLOCKS, BLOCK) if seed % 5 else None)
    cache, requests = Cache(), [random_request(rng, str(number)) for number in range(25)]

    while requests:
        batch = []
        for request in requests[:6]:
            if rng.random() < 0.05:
                cache.release(request)  # preempted
            if not request.blocks and capture.allows_prefix_hits:
                cache.hit(request)
            end = min(request.computed + rng.randint(1, 9), max(request.prompt, request.reached + 1))
            if cache.extend(request, end):
                capture.admit(request.name, request.prompt, [], request.keep).blocks = list(request.blocks)
                batch.append((request, request.computed, end))
                request.computed, request.reached = end, max(request.reached, end)
            else:
                cache.release(request)
        rng.shuffle(batch)
        states = np.concatenate(
            [true_states(each.tokens)[start:end] for each, start, end in batch] + [[[9] * 3]]
        )
        spans = [(each.name, start, end - start) for each, start, end in batch]
        capture.record_states(spans, [torch.tensor(states, dtype=torch.bfloat16, device=DEVICE)])

        for request in [each for each in requests if each.computed == len(each.tokens)]:
            (found,) = capture.take([(request.name, request.prompt, request.outputs)])
            states = true_states(request.tokens[: request.prompt + request.outputs])
            for name, embedding in wanted.items():
                ((count, data, _),) = found[name]
                expected = expected_embedding(states, request.prompt, embedding.span, embedding.pool)
                assert (count == 0) == (expected is None)
                if count:
                    np.testing.assert_allclose(np.frombuffer(data, np.float32), expected.ravel(), rtol=1e-5)
            cache.release(request)
            requests.remove(request)
    assert not capture.tracks


def test_states_that_do_not_line_up_are_withheld():
    capture = Capture({"vec": Embedding(span="all", layer=0)}, WIDTH, DEVICE, None)
    for name, start, count in [("skipped", 2, 2), ("short", 0, 4), ("far_ahead", 0, 9)]:
        capture.admit(name, 4, [], keep_states=False)
        capture.record_states([(name, start, count)], [torch.ones(count, WIDTH, device=DEVICE)])

    spans = [("skipped", 4, 0), ("short", 4, 1), ("far_ahead", 4, 1), ("unknown", 4, 0)]
    assert capture.take(spans) == [None] * 4


def test_an_encoder_output_outlives_the_encoder_cache_or_is_missed_openly():
    capture = Capture({"vec": Embedding(of="encoder")}, WIDTH, DEVICE, None)
    cached = {"cat": torch.tensor([[1.0, 2, 3], [3, 4, 5]], device=DEVICE)}
    for name, item, lookup in [("first", "cat", cached.get), ("hit", "cat", {}.get), ("lost", "dog", {}.get)]:
        capture.admit(name, 4, [item], keep_states=False)
        capture.record_media([name], lookup)

    first, hit, lost = capture.take([(name, 4, 0) for name in ("first", "hit", "lost")])

    assert first == hit == {"vec": [(1, np.float32([2, 3, 4]).tobytes(), WIDTH)]}
    assert lost is None


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_the_reserved_memory_covers_a_full_step_and_a_full_take(dtype):
    width, layers, capacity = 512, 3, Capacity(requests=16, step_positions=256, state_bytes=dtype.itemsize)
    wanted = {str(layer): Embedding(layer=layer, span="all") for layer in range(layers)}
    states = [torch.ones(capacity.step_positions, width, dtype=dtype) for _ in range(layers)]
    length = capacity.step_positions // capacity.requests
    names = list(map(str, range(capacity.requests)))

    with torch.profiler.profile(profile_memory=True) as profile:
        capture = Capture(wanted, width, torch.device("cpu"), BlockLayout(100, length), capacity.requests)
        for block, name in enumerate(names):
            capture.admit(name, length, [], keep_states=False).blocks = [block]
        capture.record_states([(name, 0, length) for name in names], states)
        assert all(capture.take([(name, length, 0) for name in names]))

    events = [each for each in profile.profiler.kineto_results.events() if each.name() == "[memory]"]
    peak = np.cumsum([each.nbytes() for each in sorted(events, key=lambda each: each.start_ns())]).max()
    assert peak <= capacity.device_bytes(layers * width, 100) <= 3 * peak

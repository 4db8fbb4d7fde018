"""Scoring's bookkeeping against a simulated model and scheduler, and how texts become its targets."""

import random
import zlib

import numpy as np
import pytest
import torch
from transformers import AutoTokenizer

from omni_batch.engine import scoring
from omni_batch.engine.continuations import branches, tokenized
from omni_batch.engine.scoring import Scorer, Scores, cache_hit_limit, likeliest, pack_targets
from omni_batch.errors import RowError
from tests.models import TEXT

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
VOCABULARY = 5


def true_states(tokens):
    """As in a causal model, a position's state depends on all the tokens up to it."""
    seeds = [zlib.crc32(bytes(tokens[: end + 1])) for end in range(len(tokens))]
    return torch.tensor(np.float32([np.random.default_rng(seed).normal(size=VOCABULARY) for seed in seeds]))


def head(states, adapter):
    assert len(states) <= 3
    return states * (1 + adapter)


@pytest.mark.parametrize("seed", range(60))
def test_choices_under_chunks_hits_and_preemption(seed, monkeypatch):
    monkeypatch.setattr(scoring, "SLICE_NUMBERS", 3 * VOCABULARY)
    rng, scorer = random.Random(seed), Scorer(head, VOCABULARY, 2, DEVICE, True)
    rows, waiting = [], {}
    for row in range(3):
        context, *endings = (rng.choices(range(3), k=rng.randint(1, 5)) for _ in range(rng.randint(2, 6)))
        made, places = branches(endings, one_each=seed % 3 == 0)
        rows.append((context, endings, places, [f"{row}.{n}" for n in range(len(made))], row % 2))
        for name, branch in zip(rows[-1][3], made, strict=True):
            targets = pack_targets(np.add(branch.offsets, len(context) - 1), branch.tokens)
            waiting[name] = (true_states(context + endings[branch.ending][:-1]), targets, row % 2)

    computed = {}
    while waiting:
        batch, states = [], []
        for name in rng.sample(sorted(waiting), rng.randint(1, len(waiting))):
            own, targets, adapter = waiting[name]
            if name not in computed or rng.random() < 0.2:
                computed[name] = rng.randint(0, min(cache_hit_limit(targets), len(own) - 1))
                scorer.admit(name, targets, adapter)
            states.append(own[computed[name] :][: rng.randint(1, 4)])
            batch.append((name, computed[name], len(states[-1])))
            computed[name] += len(states[-1])
            if computed[name] == len(own):
                del waiting[name]
        scorer.record(batch, torch.cat(states).to(DEVICE))

    for context, endings, places, names, adapter in rows:
        scores = Scores.unpack(scorer.take(names), 2)
        for ending, own in zip(endings, places, strict=True):
            expected = (true_states(context + ending)[len(context) - 1 : -1] * (1 + adapter)).log_softmax(-1)
            np.testing.assert_allclose(scores.logprobs[own], expected[range(len(ending)), ending], atol=1e-5)
            np.testing.assert_allclose(scores.top_logprobs[own], expected.topk(2).values, atol=1e-5)
            assert scores.top_token_ids[own].tolist() == expected.topk(2).indices.tolist()


def test_a_skipped_position_gives_no_scores_and_an_unknown_token_nan():
    scorer = Scorer(head, VOCABULARY, 0, DEVICE, True)
    scorer.admit("skipped", pack_targets([0, 1], [1, 1]), 0)
    scorer.admit("unknown", pack_targets([0], [VOCABULARY]), 0)
    scorer.record([("skipped", 1, 1), ("unknown", 0, 1)], true_states([1, 2]).to(DEVICE))
    skipped, unknown = scorer.take(["skipped", "unknown"])
    assert skipped is None and np.isnan(Scores.unpack([unknown], 0).logprobs).all()


def test_endings_that_differ_in_their_last_token_take_one_request():
    assert len(branches([[1], [2], [3], [1, 4], [1, 5]], one_each=False)[0]) == 1


@pytest.mark.parametrize("size", [30, 4096, 4127])
def test_top_k_is_torchs(size):
    logits = torch.randn(40, size, generator=torch.Generator().manual_seed(size))
    logits[0, -20:] += 9
    torch.testing.assert_close(likeliest(logits, 20), tuple(logits.topk(20)))


@pytest.fixture(scope="module")
def tokenizer():
    return AutoTokenizer.from_pretrained(TEXT)


class TestTokenizing:
    def test_any_split_gives_the_whole_texts_tokens(self, tokenizer):
        rng, bits = (
            random.Random(0),
            ["the", " cat", "s", " ", "\n", "123", "é", "猫", "<|im_end|>", "=" * 150],
        )
        for _ in range(300):
            text, *endings = ("".join(rng.choices(bits, k=rng.randint(1, most))) for most in (90, 3, 3))
            context = tokenizer.encode(text)
            length, found = tokenized(tokenizer, context, text, endings)
            wholes = [tokenizer.encode(text + each) for each in endings]
            assert [context[:length] + each for each in found] == wholes
            assert length == len(context) or any(each[: len(context)] != context for each in wholes)

    def test_a_token_that_straddles_the_boundary_is_scored(self, tokenizer):
        length, endings = tokenized(tokenizer, tokenizer.encode("Answer: "), "Answer: ", ["Paris", "1"])
        assert length == 2 and [tokenizer.decode(each) for each in endings] == [" Paris", " 1"]

    def test_an_empty_text_is_an_error(self, tokenizer):
        with pytest.raises(RowError, match="empty"):
            tokenized(tokenizer, [5], "a", ["b", ""])

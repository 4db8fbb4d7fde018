"""Tokenising the texts to score together with their context, and finding what they have in common."""

from collections.abc import Sequence
from os.path import commonprefix
from typing import Any, NamedTuple

import numpy as np

from omni_batch.errors import RowError

# Text changes only the tokens near it, so a long context's end stands in for all of it. That end must give
# this many of the context's own tokens before any that change.
TAIL_CHARS, ANCHOR_TOKENS = 200, 8


def tokenized(
    tokenizer: Any, context: list[int], text: str | None, continuations: Sequence[str]
) -> tuple[int, list[list[int]]]:
    """How many of the context's tokens stay, and the tokens after those for each continuation.

    A token that begins in the context and ends in a continuation is scored, or that continuation's start
    would cost nothing. All choices then start at that token, so that their sums can be compared.
    """

    def encode(text: str) -> list[int]:
        return list(tokenizer.encode(text, add_special_tokens=False))

    if not all(continuations):
        raise RowError("render", "a text to score is empty")
    if text is None:
        return len(context), list(map(encode, continuations))
    for tail in dict.fromkeys((text[-TAIL_CHARS:], text)):
        own, wholes = encode(tail), [encode(tail + each) for each in continuations]
        is_closed = context[-1:] == [tokenizer.eos_token_id] != own[-1:]  # by the tokenizer, not the text
        length, kept = len(context) - is_closed, len(commonprefix([own, *wholes]))  # noqa: RUF071
        redone = len(own) - kept
        checked = redone + (ANCHOR_TOKENS if tail != text else 0)
        if (
            checked <= min(len(own), length)
            and context[length - checked : length] == own[len(own) - checked :]
        ):
            return length - redone, [whole[kept:] for whole in wholes]
    raise RowError("render", "a text to score joins the prompt's last token, which the processor has changed")


class Branch(NamedTuple):
    """One engine request: the context and one ending, and the tokens that its states score."""

    ending: int
    offsets: list[int]  # of each target, in the endings
    tokens: list[int]


def branches(endings: Sequence[list[int]], one_each: bool) -> tuple[list[Branch], list[np.ndarray]]:
    """The requests, and for each ending where its tokens are among all their targets.

    Endings that begin alike share those targets. One that differs from another only in its last token needs
    no request, so single letters take one for all. With `one_each`, request i is that of ending i regardless.
    """
    made = {n: Branch(n, [], []) for n in range(len(endings))} if one_each else {}
    nodes: dict[tuple[int, int], int] = {}  # a trie: from a node and a token to the next node
    owners: dict[int, int] = {}  # the ending whose request computes the state at a node
    targets: list[tuple[int, int]] = []  # by node: the owner of the state before it, and its place there
    paths: dict[int, list[int]] = {}
    for number in sorted(range(len(endings)), key=lambda n: -len(endings[n])):
        node, paths[number] = -1, []
        for offset, token in enumerate(endings[number]):
            if (node, token) not in nodes:
                owner = owners.setdefault(node, number)
                branch = made.setdefault(owner, Branch(owner, [], []))
                nodes[node, token] = len(targets)
                targets.append((owner, len(branch.tokens)))
                branch.offsets.append(offset)
                branch.tokens.append(token)
            node = nodes[node, token]
            paths[number].append(node)
    sizes = [len(branch.tokens) for branch in made.values()]
    firsts = dict(zip(made, np.cumsum([0, *sizes[:-1]]), strict=True))
    places = np.array([firsts[owner] + place for owner, place in targets])
    return list(made.values()), [places[paths[number]] for number in range(len(endings))]

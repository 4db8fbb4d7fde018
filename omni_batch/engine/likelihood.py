"""`task: likelihood` on either side of the engine: a rendered prompt to requests, and scores to an answer."""

from collections.abc import Callable, Sequence, Set
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from vllm.inputs import split_enc_dec_input

from omni_batch.columns.table import Answer
from omni_batch.config import Stage
from omni_batch.engine.continuations import branches, tokenized
from omni_batch.engine.long_text import shortened
from omni_batch.engine.loss_mask import LossMask
from omni_batch.engine.scoring import SCORES, TARGETS, Scores, pack_targets
from omni_batch.errors import RowError
from omni_batch.records import Prompt

Piece = dict[str, Any]  # what vLLM's renderer gives, and the engine takes


@dataclass(frozen=True, slots=True)
class Scored:
    """What a row scores: its context followed by each of its endings. A whole text has one empty ending."""

    context: list[int]
    mask: np.ndarray  # over the context
    endings: list[list[int]]
    places: list[np.ndarray]  # by ending: where its scored tokens are among the targets of all the pieces
    texts: list[str] | None  # the context's, then each ending's; None if that is not what the model saw

    @property
    def longest(self) -> list[int]:
        return self.context + max(self.endings, key=len)


class Likelihood:
    """In a render process."""

    def __init__(self, renderer: Any, as_text: Callable[[Prompt], str], context: Callable[[], int]) -> None:
        self._tokenizer, self._model, self._context = renderer.tokenizer, renderer.model_config, context
        stops = self._model.try_get_generation_config().get("eos_token_id")
        stops = [
            *(stops if isinstance(stops, list) else [stops]),
            getattr(self._tokenizer, "eos_token_id", None),
        ]
        self._loss_mask = self._tokenizer and LossMask(
            as_text, self._tokenizer, [s for s in stops if s is not None]
        )

    def __call__(self, stage: Stage, prompt: Prompt, piece: Piece) -> tuple[list[Piece], Scored, bool]:
        """The engine's requests, what they score, and whether the prompt was truncated."""
        decoder = dict(split_enc_dec_input(piece)[1])
        text = decoder.pop("prompt", None)
        tokens = list(decoder.get("prompt_token_ids") or [0] * len(decoder.get("prompt_embeds", ())))
        media = _media_mask(decoder, len(tokens))
        tokens, mask, endings = self._targets(prompt, tokens, text, media)

        # No state of the last token is needed to score it, so the engine gets it only for its embedding.
        keeps_last = bool(stage.embeddings or (not endings[0] and media[-1]))
        cut = slice(0, 0)
        if side := stage.prompt.truncate:
            cut = self._cut(tokens, self._context() - keeps_last - max(map(len, endings)), side)
        if is_cut := cut.stop > cut.start:
            if media[cut].any():
                raise RowError("render", "prompt.truncate would cut into the row's media")
            decoder, mask, text = _without(decoder, cut), np.delete(mask, cut), None
            del tokens[cut]
            mask[0] = False
        if not tokens or not (mask.any() or all(endings)):
            raise RowError("render", "there is no token to score after the first, which nothing predicts")

        if endings[0]:
            made, places = branches(endings, one_each=bool(stage.embeddings))
            inputs = [tokens + endings[branch.ending] for branch in made]
            targets = [pack_targets(np.add(each.offsets, len(tokens) - 1), each.tokens) for each in made]
        else:
            scored = np.flatnonzero(mask)
            inputs, places = [tokens], [np.arange(len(scored))]
            targets = [pack_targets(scored - 1, np.array(tokens)[scored])]
        pieces = [
            _with_tokens(piece, decoder, ids if keeps_last else ids[:-1]) | {TARGETS: own}
            for ids, own in zip(inputs, targets, strict=True)
        ]
        texts = None if text is None else [text, *(prompt.continuations or [""])]
        return pieces, Scored(tokens, mask, endings, places, texts), is_cut

    def _targets(
        self, prompt: Prompt, tokens: list[int], text: str | None, media: np.ndarray
    ) -> tuple[list[int], np.ndarray, list[list[int]]]:
        """The context, which of its tokens are scored, and the endings."""
        if prompt.continuations is not None:
            for each in prompt.continuations:  # raises for a huge one, before it is tokenised
                shortened(Prompt(text=each), self._tokenizer, self._model.max_model_len, None)
            length, endings = tokenized(self._tokenizer, tokens, text, prompt.continuations)
            if media[length:].any():
                raise RowError("render", "a text to score joins the last token of the row's media")
            return tokens[:length], np.zeros(length, bool), endings
        if prompt.embeds is not None:
            raise RowError("render", "prompt embeddings have no tokens to score. Add prompt.answer.")
        mask = ~media if prompt.messages is None else self._loss_mask(prompt, text, tokens)
        mask[:1] = False
        return tokens, mask, [[]]

    def _cut(self, tokens: list[int], room: int, side: str) -> slice:
        """The tokens to take out. A text to score is never cut, and neither is the start token."""
        if len(tokens) <= room:
            return slice(0, 0)
        if room < 2:
            raise RowError("render", "a text to score does not fit the model's maximum context length")
        first = room if side == "right" else int(tokens[0] == getattr(self._tokenizer, "bos_token_id", None))
        return slice(first, first + len(tokens) - room)


def read_scores(
    scored: Scored, captures: Sequence[dict[str, Any]], top_k: int, include: Set[str], tokenizer: Any
) -> Answer:
    """With choices, all but `choice_logprobs` is of the likeliest."""
    scores = Scores.unpack([capture[SCORES] for capture in captures], top_k)
    if np.isnan(scores.logprobs).any():
        raise RowError(
            "engine", "a logprob is NaN: the model overflowed, or a token is not in its vocabulary"
        )
    sums = [float(scores.logprobs[places].sum(dtype=np.float64)) for places in scored.places]
    choice = int(np.argmax(sums))
    places, ending = scored.places[choice], scored.endings[choice]
    with np.errstate(over="ignore"):
        perplexity = float(np.exp(-sums[choice] / len(places)))
    answer = Answer(
        logprob=sums[choice],
        num_scored_tokens=len(places),
        perplexity=perplexity,
        choice_logprobs=sums,
        choice=choice,
        num_prompt_tokens=len(scored.context) + len(ending),
        num_output_tokens=0,
    )
    optional: dict[str, Callable[[], Any]] = {
        "prompt_token_ids": lambda: scored.context + ending,
        "rendered_prompt": lambda: (
            scored.texts[0] + scored.texts[1 + choice]
            if scored.texts
            else tokenizer.decode(scored.context + ending, skip_special_tokens=False)
        ),
        "loss_mask": lambda: np.concatenate([scored.mask, np.ones(len(ending), bool)]),
        "token_logprobs": lambda: scores.logprobs[places],
        "top_token_ids": lambda: scores.top_token_ids[places],
        "top_logprobs": lambda: scores.top_logprobs[places],
    }
    for name in include:
        setattr(answer, name, optional[name]())
    return answer


def _media_mask(decoder: Piece, length: int) -> np.ndarray:
    mask = np.zeros(length, bool)
    for places in decoder.get("mm_placeholders", {}).values():
        for place in places:
            mask[place.offset : place.offset + place.length] = True
    return mask


def _without(decoder: Piece, cut: slice) -> Piece:
    """With its embeddings and the places of its media as they are once those tokens are gone."""
    if (embeds := decoder.get("prompt_embeds")) is not None:
        return decoder | {"prompt_embeds": torch.cat([embeds[: cut.start], embeds[cut.stop :]])}
    moved = {
        modality: [
            replace(each, offset=each.offset - cut.stop + cut.start) if each.offset >= cut.stop else each
            for each in places
        ]
        for modality, places in decoder.get("mm_placeholders", {}).items()
    }
    return decoder | {"mm_placeholders": moved} if moved else decoder


def _with_tokens(piece: Piece, decoder: Piece, tokens: list[int]) -> Piece:
    decoder = decoder | {"prompt_token_ids": tokens}
    if (embeds := decoder.get("prompt_embeds")) is not None:  # the engine embeds the tokens after them
        added = len(tokens) - len(embeds)
        decoder["prompt_embeds"] = torch.nn.functional.pad(embeds, (0, 0, 0, added))
        decoder["is_token_ids"] = [False] * len(embeds) + [True] * added
    return piece | {"decoder_prompt": decoder} if "decoder_prompt" in piece else decoder

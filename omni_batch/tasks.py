"""The kinds of work that a model does. A new task is a class here, and its columns in columns/table.py."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np


@dataclass(frozen=True)
class Model:
    """What a task needs to know of its model."""

    name: str
    generates: bool
    labels: Mapping[int, str] | None  # of a classifier
    embedding_size: int


class Task:
    """Unless it generates or scores tokens, it gets a pooled vector for each text of its prompt."""

    columns: tuple[str, ...]
    heading: str  # over a result in the report
    generates = False
    scores_tokens = False  # the prompt's own, with prompt.answer or prompt.choices
    calls_tools = False  # its answers are parsed for tool calls
    takes_pair = False  # prompt.text with prompt.text_pair
    openai_urls: tuple[str, ...] = ()

    @property
    def pools(self) -> bool:
        return not (self.generates or self.scores_tokens)

    def check(self, stage: Any) -> None:
        """Raise ValueError for a `Stage` whose keys do not fit the task."""
        if stage.prompt.has_continuations:
            raise ValueError("prompt.answer and prompt.choices are scored by `task: likelihood`.")

    def describe(self, row: Mapping[str, Any], prefix: str) -> str:
        """A result in a few words, for people."""
        return row.get(prefix + "generation") or row.get(prefix + "label") or ""

    def objection(self, model: Model) -> str | None:
        """Why the model cannot do this task."""
        return None

    def width(self, model: Model, options: Mapping[str, Any]) -> int:
        """Of its vector column."""
        return 1

    def read(self, vectors: Sequence[np.ndarray], model: Model) -> dict[str, Any]:
        """The value of each of its `columns`."""
        raise NotImplementedError


class Generate(Task):
    columns, heading, generates = ("generation", "finish_reason"), "answer", True
    openai_urls = (
        *("/v1/chat/completions", "/v1/completions", "/v1/responses"),
        *("/v1/audio/transcriptions", "/v1/audio/translations"),
    )

    def objection(self, model: Model) -> str | None:
        return None if model.generates else "does not generate text. Set task to embed, classify or score."


class CallingTools(Generate):
    """`generate`, with a tool-call parser or a server."""

    calls_tools = True

    def describe(self, row: Mapping[str, Any], prefix: str) -> str:
        calls = (
            "{name}({arguments})".format(**call["function"]) for call in row.get(prefix + "tool_calls") or ()
        )
        return "\n".join(filter(None, (super().describe(row, prefix), *calls)))


class Likelihood(Task):
    columns, heading, scores_tokens = ("logprob", "num_scored_tokens", "perplexity"), "likelihood", True

    def check(self, stage: Any) -> None:
        prompt = stage.prompt
        whole = (prompt.text, prompt.token_ids, prompt.messages, prompt.request)
        if not prompt.has_continuations and all(form is None for form in whole):
            raise ValueError("this prompt has nothing to score. Add prompt.answer or prompt.choices.")
        if prompt.transcribes and prompt.language is None:
            raise ValueError("scoring a transcript needs prompt.language.")
        if others := [
            key for key, value in stage.sampling.items() if key != "logprobs" and value is not None
        ]:
            raise ValueError(f"`task: likelihood` samples nothing, so set sampling.{others[0]} to null.")
        if type(top_k := stage.sampling.get("logprobs") or 0) is not int or top_k < 0:
            raise ValueError(f"sampling.logprobs: expected how many top tokens to keep, found {top_k!r}.")
        for name, embedding in stage.embeddings.items():
            if embedding.span == "output":
                raise ValueError(f"embeddings.{name}: scored tokens are part of the prompt. Use span=prompt.")

    def describe(self, row: Mapping[str, Any], prefix: str) -> str:
        logprob, count, perplexity = (row[prefix + name] for name in self.columns)
        text = f"logprob {logprob:.2f} over {count:,} tokens, perplexity {perplexity:.4g}"
        if sums := row.get(prefix + "choice_logprobs"):
            return f"choice {row[prefix + 'choice']} of [{', '.join(f'{x:.2f}' for x in sums)}]: {text}"
        return text

    def objection(self, model: Model) -> str | None:
        return None if model.generates else "does not predict tokens. Set task to embed, classify or score."


class Embed(Task):
    columns, heading = ("embedding",), "embedded"
    openai_urls = ("/v1/embeddings", "/v1/score", "/v1/rerank")

    def objection(self, model: Model) -> str | None:
        return "is a classifier. Set task to classify or score." if model.labels else None

    def width(self, model: Model, options: Mapping[str, Any]) -> int:
        return options.get("dimensions") or model.embedding_size

    def read(self, vectors: Sequence[np.ndarray], model: Model) -> dict[str, Any]:
        return {"embedding": vectors[0]}


class Classify(Task):
    columns, heading = ("label", "probabilities"), "label"

    def objection(self, model: Model) -> str | None:
        return None if model.labels else "is not a classifier."

    def width(self, model: Model, options: Mapping[str, Any]) -> int:
        return len(model.labels or ())

    def read(self, vectors: Sequence[np.ndarray], model: Model) -> dict[str, Any]:
        return {"label": (model.labels or {})[int(vectors[0].argmax())], "probabilities": vectors[0]}


class Score(Task):
    """A cross-encoder reads both texts at once. With an embedding model, the score is their cosine."""

    columns, heading, takes_pair = ("score",), "score", True
    openai_urls = ("/v1/score", "/v1/rerank")

    def objection(self, model: Model) -> str | None:
        count = len(model.labels or ())
        return f"has {count} labels. Use classify." if count > 1 else None

    def describe(self, row: Mapping[str, Any], prefix: str) -> str:
        return f"{row[prefix + 'score']:.4g}"

    def read(self, vectors: Sequence[np.ndarray], model: Model) -> dict[str, Any]:
        return {"score": float(vectors[0].item() if model.labels else unit(vectors[0]) @ unit(vectors[1]))}


TASKS = {
    "generate": Generate(),
    "likelihood": Likelihood(),
    "embed": Embed(),
    "classify": Classify(),
    "score": Score(),
}
CALLING_TOOLS = CallingTools()


def unit(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.maximum(np.linalg.norm(vectors, axis=-1, keepdims=True), 1e-12)

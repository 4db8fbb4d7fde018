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
    """One that does not generate gets a pooled vector from the engine for each text of its prompt."""

    columns: tuple[str, ...]
    heading: str  # over a result in the report
    generates = False
    takes_pair = False  # prompt.text with prompt.text_pair
    openai_urls: tuple[str, ...] = ()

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
    openai_urls = ("/v1/chat/completions", "/v1/completions")

    def objection(self, model: Model) -> str | None:
        return None if model.generates else "does not generate text. Set task to embed, classify or score."


class Embed(Task):
    columns, heading, openai_urls = ("embedding",), "embedded", ("/v1/embeddings",)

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

    def objection(self, model: Model) -> str | None:
        count = len(model.labels or ())
        return f"has {count} labels. Use classify." if count > 1 else None

    def read(self, vectors: Sequence[np.ndarray], model: Model) -> dict[str, Any]:
        return {"score": float(vectors[0].item() if model.labels else unit(vectors[0]) @ unit(vectors[1]))}


TASKS = {"generate": Generate(), "embed": Embed(), "classify": Classify(), "score": Score()}


def unit(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.maximum(np.linalg.norm(vectors, axis=-1, keepdims=True), 1e-12)

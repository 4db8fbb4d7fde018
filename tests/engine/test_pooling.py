"""The tasks embed, classify and score, against transformers."""

import numpy as np
import pytest
import torch
from transformers import AutoModel, AutoModelForSequenceClassification, AutoTokenizer

from tests.models import EMBEDDER, RERANKER
from tests.reference import assert_close, cosine

PAIRS = [
    {"question": "Where is the Eiffel Tower?", "passage": "The Eiffel Tower stands in Paris."},
    {"question": "Where is the Eiffel Tower?", "passage": "Bread needs flour and water."},
]
PAIR_PROMPT = {"text": "{{ question }}", "text_pair": "{{ passage }}"}


@torch.no_grad()
def forward(kind, name, *texts):
    inputs = AutoTokenizer.from_pretrained(name)(*texts, return_tensors="pt")
    return kind.from_pretrained(name, dtype=torch.float32)(**inputs)


def embedded(text):
    return torch.nn.functional.normalize(forward(AutoModel, EMBEDDER, text).last_hidden_state.mean(1))[0]


def test_embed(run_rows):
    for row in run_rows("embed"):
        assert_close(row["embedding"], embedded(row["text"]))


def test_score_with_an_embedding_model_is_the_cosine(run_rows):
    rows = run_rows({"task": "score", "model": {"name": EMBEDDER}, "prompt": PAIR_PROMPT}, PAIRS)
    expected = [cosine(embedded(row["question"]), embedded(row["passage"])) for row in rows]
    np.testing.assert_allclose([row["score"] for row in rows], expected, atol=0.01)


def test_score_with_a_cross_encoder(run_rows):
    for row in run_rows({"task": "score", "model": {"name": RERANKER}, "prompt": PAIR_PROMPT}, PAIRS):
        logit = forward(AutoModelForSequenceClassification, RERANKER, row["question"], row["passage"]).logits
        assert row["score"] == pytest.approx(logit.item(), abs=0.1)


def test_classify(run_rows, tmp_path):
    labels = {0: "red", 1: "green", 2: "blue"}
    torch.manual_seed(0)
    model = AutoModelForSequenceClassification.from_pretrained(EMBEDDER, id2label=labels)
    torch.nn.init.normal_(model.classifier.weight)
    folder = tmp_path / "classifier"
    model.save_pretrained(folder)
    AutoTokenizer.from_pretrained(EMBEDDER).save_pretrained(folder)
    job = {"task": "classify", "model": {"name": str(folder)}, "prompt": {"text": "{{ passage }}"}}

    for row in run_rows(job, PAIRS):
        expected = forward(AutoModelForSequenceClassification, folder, row["passage"]).logits[0].softmax(0)
        np.testing.assert_allclose(row["probabilities"], expected, atol=0.02)
        assert row["label"] == labels[int(expected.argmax())]

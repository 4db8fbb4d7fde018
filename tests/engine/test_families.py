"""Capture on model families whose layers or caches differ from Llama's."""

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests import families
from tests.engine.test_embeddings import TEXTS, check
from tests.engine.test_likelihood import CHOICES, check_choices, likelihood


# The release lane cannot run the hybrid, whose CPU kernel in vLLM 0.36 is newer than those linked in.
@pytest.mark.parametrize(
    ("save", "layer"),
    [
        pytest.param(
            families.save_mixture_of_experts, 1, marks=[pytest.mark.release, pytest.mark.release_only]
        ),
        (families.save_hybrid, -1),
    ],
)
def test_capture_matches_transformers(run_rows, tmp_path, save, layer):
    model = save(tmp_path / "model")
    embeddings = {
        "mean": {"span": "all"},
        "prompt": {"layer": layer},
        "last": {"span": "output", "pool": "last"},
    }
    job = {
        "model": {"name": model},
        "engine": {"max_num_batched_tokens": 64, "max_num_seqs": 4, "max_model_len": 256},
        "prompt": {"text": "{{ text }}"},
        "sampling": {"temperature": 0, "max_tokens": 3, "ignore_eos": True},
        "output": {"include": ["prompt_token_ids", "output_token_ids"]},
    }

    rows = run_rows(job, [{"text": text} for text in TEXTS[:3]], embeddings=embeddings)

    check(rows, embeddings, AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32))


def test_likelihood_on_a_hybrid_that_scales_its_logits(run_rows, tmp_path):
    model = families.save_hybrid(tmp_path / "model")
    engine = {"dtype": "float32", "max_num_batched_tokens": 64, "max_num_seqs": 4, "max_model_len": 256}

    rows = run_rows(
        likelihood(model, engine, text="{{ text }}", choices=CHOICES), [{"text": t} for t in TEXTS[:3]]
    )

    reference = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    for row in rows:
        check_choices(row, reference, AutoTokenizer.from_pretrained(model))

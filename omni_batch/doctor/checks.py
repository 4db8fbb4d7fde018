"""Small jobs with this hardware's defaults, compared with float32 transformers on the CPU."""

import io
from collections.abc import Callable, Iterator
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers as tf
from PIL import Image

import omni_batch
from omni_batch.doctor.models import save_tiny_llama, save_tiny_qwen_vl

# Deep enough that a GPU's memory holds a usual number of cache blocks.
LAYERS = 8
# Rounding to bfloat16 stays several times below both, and another token's or layer's values far above.
MAX_LOGPROB_ERROR, MAX_VECTOR_ERROR = 0.15, 0.1

OPENING = (
    "Rows that begin with these words share whole blocks of the prefix cache, whatever its block size. " * 2
)
TEXTS = [OPENING + "One.", "A short row.", OPENING + "And another."]
EMBEDDINGS: dict[str, dict[str, Any]] = {
    "prompt_mean": {"span": "prompt"},
    "inner_mean": {"span": "all", "layer": LAYERS // 2},
    "input_last": {"span": "prompt", "pool": "last", "layer": 0},
    "answer_states": {"span": "output", "pool": "none"},
}

Row = dict[str, Any]
Pair = tuple[Row, Any]  # an output row, and what transformers computes for its tokens


def checks(folder: Path, two_ranks: bool) -> Iterator[tuple[str, Callable[[], str]]]:
    """Each check with its name. A check returns what it measured, or raises."""
    tf.logging.set_verbosity_error()
    tf.logging.disable_progress_bar()
    llama = save_tiny_llama(folder / "llama", LAYERS)
    text = cache(partial(_text_job, folder / "text", llama, {}))
    yield "generation", lambda: _compare_logprobs(text())
    yield "capture", lambda: _compare_states(text())
    yield "images", partial(_check_images, folder / "images", save_tiny_qwen_vl(folder / "qwen-vl", LAYERS))
    if two_ranks:
        sharded = cache(partial(_text_job, folder / "ranks", llama, {"tensor_parallel_size": 2}))
        yield "two ranks", lambda: f"{_compare_logprobs(sharded())}; {_compare_states(sharded())}"


def _run(output: Path, model: str, data: list[Row], **job: Any) -> list[Row]:
    summary = omni_batch.run(
        job,
        model={"name": model},
        source={"data": data},
        sampling={"temperature": 0, "max_tokens": 8, "ignore_eos": True},
        output={"path": output, "include": ["prompt_token_ids", "output_token_ids", "logprobs"]},
        run={"max_error_rate": 0, "max_restarts": 0},
        cluster={"replicas": 1},
    )
    return summary.dataset().to_table().to_pylist()


@torch.no_grad()
def _text_job(output: Path, model: str, engine: dict[str, Any]) -> list[Pair]:
    data = [{"text": text} for text in TEXTS]
    rows = _run(output, model, data, engine=engine, prompt={"text": "{{ text }}"}, embeddings=EMBEDDINGS)
    reference = tf.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    return [(row, reference(_input_ids(row), output_hidden_states=True)) for row in rows]


@torch.no_grad()
def _check_images(output: Path, model: str) -> str:
    noise = np.random.default_rng(0)
    first, second = (Image.fromarray(noise.integers(0, 256, (64, 96, 3), np.uint8)) for _ in range(2))
    asked = [(first, "What?"), (second, "What?"), (first, "And where?")]
    data = [{"image": _png(image), "text": text} for image, text in asked]
    prompt = {"user": "{{ text }}", "images": "image"}
    rows = _run(output, model, data, prompt=prompt, embeddings={"image_mean": {"of": "encoder"}})

    processor = tf.AutoProcessor.from_pretrained(model)
    reference = tf.AutoModelForImageTextToText.from_pretrained(model, dtype=torch.float32)
    pairs, errors = [], []
    for row, (image, text) in zip(rows, asked, strict=True):
        turn = {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": text}]}
        inputs = processor(text=processor.apply_chat_template([turn]), images=[image], return_tensors="pt")
        if inputs["input_ids"][0].tolist() != row["prompt_token_ids"]:
            raise AssertionError("a prompt's tokens differ from transformers'")
        ids, pixels = _input_ids(row), {key: inputs[key] for key in ("pixel_values", "image_grid_thw")}
        pairs.append(
            (row, reference(ids, **pixels, mm_token_type_ids=(ids == processor.image_token_id).int()))
        )
        features = reference.model.visual(*pixels.values())
        stacked = torch.cat([features.pooler_output, *features.deepstack_features], 1)
        errors.append(_vector_error(row["image_mean"][0], stacked.mean(0)))
    return f"{_compare_logprobs(pairs)}; {_within('encoder outputs', errors, MAX_VECTOR_ERROR)}"


def _compare_logprobs(pairs: list[Pair]) -> str:
    """Against the likeliest token's too, since a greedy answer may break a near tie either way."""
    errors = []
    for row, expected in pairs:
        logprobs = expected.logits[0, row["num_prompt_tokens"] - 1 :].log_softmax(-1)
        for found, every in zip(row["logprobs"], logprobs, strict=True):
            errors += [
                abs(found["logprob"] - float(each)) for each in (every[found["token_id"]], every.max())
            ]
    return _within("logprobs", errors, MAX_LOGPROB_ERROR)


def _compare_states(pairs: list[Pair]) -> str:
    errors = []
    for row, expected in pairs:
        length = row["num_prompt_tokens"]
        for name, embedding in EMBEDDINGS.items():
            span = {"prompt": slice(length), "output": slice(length, None), "all": slice(None)}[
                embedding["span"]
            ]
            states = expected.hidden_states[embedding.get("layer", -1)][0, span]
            pooled = {"mean": states.mean(0), "last": states[-1], "none": states}[
                embedding.get("pool", "mean")
            ]
            errors.append(_vector_error(row[name], pooled))
    return _within("hidden states", errors, MAX_VECTOR_ERROR)


def _within(what: str, errors: list[float], limit: float) -> str:
    worst = np.max(errors)
    if not worst <= limit:
        raise AssertionError(f"{what} differ from transformers' by {worst:.3f}, and {limit} is allowed")
    return f"{what} within {worst:.3f} of transformers'"


def _vector_error(found: Any, expected: torch.Tensor) -> float:
    """The relative error: their distance divided by the norm of `expected`."""
    found = torch.tensor(found)
    return float((found - expected).norm() / expected.norm()) if found.shape == expected.shape else np.inf


def _input_ids(row: Row) -> torch.Tensor:
    return torch.tensor([row["prompt_token_ids"] + row["output_token_ids"][:-1]])


def _png(image: Image.Image) -> bytes:
    file = io.BytesIO()
    image.save(file, "PNG")
    return file.getvalue()

"""Seeded workloads: rows in a Parquet file, and the model and limits that every contender gets."""

import io
import random
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

from omni_batch.config.load import ROOT

VISION = "HuggingFaceTB/SmolVLM-256M-Instruct"
TEXT = "HuggingFaceTB/SmolLM2-135M-Instruct"

WORDS = (  # noqa: SIM905
    "river city garden market winter engine letter doctor island bridge forest teacher window journey "
    "music harbor village promise morning mountain kitchen soldier painter station river story silver "
    "finds builds remembers crosses opens follows changes watches carries repairs quiet bright ancient "
    "narrow distant patient golden broken gentle sudden the the a and with near under before after"
).split()
QUESTIONS = [
    "What is the main subject?",
    "Which colour stands out?",
    "Is it indoors or outdoors?",
    "What is the mood?",
    "Is a person mentioned?",
    "What should the title be?",
]

Rows = list[dict[str, Any]]


@dataclass(frozen=True)
class Workload:
    model: str
    rows: Callable[[random.Random, int], Rows]
    size: int  # of distinct images, documents or prompts, before --scale
    max_tokens: int
    engine: dict[str, Any] = field(default_factory=dict)
    kind: str = "chat"  # or "transcribe", "embed"
    one_layer: bool = False


def words(rng: random.Random, count: int) -> str:
    return " ".join(rng.choices(WORDS, k=count))


def photograph(rng: random.Random, width: int, height: int) -> bytes:
    """A random crop of a demo photograph, with grain, so that it compresses as a camera's picture does."""
    photo = rng.choice(_photos())
    left, top = rng.uniform(0, photo.width / 3), rng.uniform(0, photo.height / 3)
    box = (left, top, left + photo.width * 0.6, top + photo.height * 0.6)
    pixels = np.asarray(photo.resize((width, height), Image.Resampling.BILINEAR, box))
    grain = np.random.default_rng(rng.getrandbits(32)).integers(0, 14, (height, width, 1), np.uint8)
    stream = io.BytesIO()
    Image.fromarray(np.minimum(pixels, 242) + grain).save(stream, "JPEG", quality=90)
    return stream.getvalue()


@cache
def _photos() -> list[Image.Image]:
    cells = pq.read_table(ROOT / "jobs/data/photos.parquet")["image"].to_pylist()
    return [Image.open(io.BytesIO(cell["bytes"])).convert("RGB") for cell in cells]


def _captions(width: int, height: int) -> Callable[[random.Random, int], Rows]:
    return lambda rng, size: [
        {"image": photograph(rng, width, height), "text": "Describe this photograph."} for _ in range(size)
    ]


def _vqa(rng: random.Random, size: int) -> Rows:
    images = [photograph(rng, 640, 480) for _ in range(size)]
    return [{"image": image, "text": question} for image in images for question in QUESTIONS[:4]]


def _tiles(rng: random.Random, size: int) -> Rows:
    images = [photograph(rng, 640, 480) for _ in range(size)]
    return [{"image": image, "text": f"Where is the {word}?"} for image in images for word in WORDS[:16]]


def _judge(rng: random.Random, size: int) -> Rows:
    documents = [words(rng, 700) for _ in range(size)]
    return [{"text": f"{document}\n\n{question}"} for document in documents for question in QUESTIONS]


def _chat(rng: random.Random, size: int) -> Rows:
    return [{"text": f"Write a story with these words: {words(rng, 8)}."} for _ in range(size)]


def _passages(rng: random.Random, size: int) -> Rows:
    return [{"text": words(rng, rng.randint(10, 120))} for _ in range(size)]


def _speech(rng: random.Random, size: int) -> Rows:
    import soundfile

    cells = pq.read_table(ROOT / "jobs/data/speech.parquet")["audio"].to_pylist()
    clips = [soundfile.read(io.BytesIO(cell["bytes"])) for cell in cells]
    rows = []
    for _ in range(size):
        samples = np.concatenate([clip for clip, _ in rng.choices(clips, k=3)]) * rng.uniform(0.5, 1)
        stream = io.BytesIO()
        soundfile.write(stream, samples, clips[0][1], format="FLAC")
        rows.append({"audio": stream.getvalue()})
    return rows


def _shuffled(rows: Callable[[random.Random, int], Rows]) -> Callable[[random.Random, int], Rows]:
    return lambda rng, size: rng.sample(made := rows(rng, size), len(made))


_ONE_TILE = {"mm_processor_kwargs": {"do_image_splitting": False}}
_ROOMY = {"max_model_len": 1024, "kv_cache_memory_bytes": 2 << 30}
# The caches are small so that a few minutes of rows outgrow them, as millions of rows outgrow a GPU's.
# The encoder's cache holds max_num_batched_tokens positions: 8 images. This KV cache holds 15 rows.
_VQA = {**_ONE_TILE, "max_model_len": 256, "max_num_batched_tokens": 512, "kv_cache_memory_bytes": 32 << 20}
_JUDGE = {"max_model_len": 1024, "kv_cache_memory_bytes": 80 << 20}  # 5 documents

WORKLOADS = {
    "vqa": Workload(VISION, _shuffled(_vqa), 40, 4, _VQA),
    "judge": Workload(TEXT, _shuffled(_judge), 30, 4, _JUDGE),
    "feed": Workload(VISION, _captions(4000, 3000), 256, 4, _ONE_TILE | _ROOMY, one_layer=True),
    "caption": Workload(VISION, _captions(640, 480), 128, 32, _ONE_TILE | _ROOMY),
    "chat": Workload(TEXT, _chat, 256, 128, _ROOMY),
    "tiles": Workload(VISION, _tiles, 48, 4, _ROOMY, one_layer=True),
    "vqa-sorted": Workload(VISION, _vqa, 40, 4, _VQA),
    "judge-sorted": Workload(TEXT, _judge, 30, 4, _JUDGE),
    "transcribe": Workload(
        "openai/whisper-tiny", _speech, 96, 48, {"kv_cache_memory_bytes": 2 << 30}, "transcribe"
    ),
    "embed": Workload("sentence-transformers/all-MiniLM-L6-v2", _passages, 4000, 0, {}, "embed"),
}
HEADLINE = ["vqa", "judge", "feed", "caption", "chat"]


def write_rows(name: str, path: Path, scale: float = 1, seed: int = 0) -> None:
    workload = WORKLOADS[name]
    rows = workload.rows(random.Random(seed), max(round(workload.size * scale), 1))
    pq.write_table(
        pa.Table.from_pylist(rows), path, row_group_size=max(len(rows) // 16, 1), compression="none"
    )


def one_layer_model(name: str, folder: Path) -> str:
    """The model's real processor before next to no model: how a host looks to a fast GPU."""
    import torch
    from transformers import AutoConfig, AutoModelForImageTextToText, AutoProcessor

    config = AutoConfig.from_pretrained(name)
    config.text_config.num_hidden_layers = config.vision_config.num_hidden_layers = 1
    config.vision_config.update({"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 1})
    torch.manual_seed(0)
    AutoModelForImageTextToText.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    AutoProcessor.from_pretrained(name).save_pretrained(folder)
    return str(folder)


def job_of(workload: Workload, model: str, engine: dict[str, Any], rows: Path) -> dict[str, Any]:
    """The omni_batch job. Other contenders read their settings from it too."""
    job: dict[str, Any] = {"model": {"name": model}, "engine": engine, "source": {"path": str(rows)}}
    if workload.kind == "embed":
        return job | {"task": "embed", "prompt": {"text": "{{ text }}"}}
    job["sampling"] = {"temperature": 0, "max_tokens": workload.max_tokens}
    if workload.kind == "transcribe":
        return job | {"prompt": {"audio": "audio", "language": "en"}}
    job["sampling"]["ignore_eos"] = True  # so that every contender generates as many tokens
    images = {"images": "image"} if "image" in pq.read_schema(rows).names else {}
    return job | {"prompt": {"user": "{{ text }}", **images}}

"""Seeded workloads: rows in a Parquet file, and the model and limits that every contender gets."""

import io
import random
import shutil
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from benchmarks.videos import one_minute
from PIL import Image

from omni_batch.config.load import ROOT

VISION = "HuggingFaceTB/SmolVLM-256M-Instruct"
TEXT = "HuggingFaceTB/SmolLM2-135M-Instruct"
EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"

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
    own_process: bool = False  # each engine has one, even on a CPU
    peer: str | None = None  # a contender besides vLLM
    lookaheads: int | None = None  # the rows are this many times our lookahead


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


def _sentences(rng: random.Random, size: int) -> Rows:
    return [{"text": words(rng, rng.randint(5, 25))} for _ in range(size)]


def _videos(rng: random.Random, size: int) -> Rows:
    return [{"video": one_minute(rng, photograph), "text": "What happens?"} for _ in range(size)]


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
_NO_CACHE = {"kv_cache_memory_bytes": 1 << 27}  # left unset, vLLM claims most of the memory
# The caches are small so that a few minutes of rows outgrow them, as millions of rows outgrow a GPU's.
# The encoder's cache holds max_num_batched_tokens positions: 8 images. This KV cache holds 15 rows.
_VQA = {**_ONE_TILE, "max_model_len": 256, "max_num_batched_tokens": 512, "kv_cache_memory_bytes": 32 << 20}
_JUDGE = {"max_model_len": 1024, "kv_cache_memory_bytes": 80 << 20}  # 5 documents

WORKLOADS = {
    "vqa": Workload(VISION, _shuffled(_vqa), 40, 4, _VQA, peer="ray", lookaheads=10),
    "judge": Workload(TEXT, _shuffled(_judge), 24, 4, _JUDGE, peer="ray", lookaheads=10),
    "feed": Workload(VISION, _captions(4000, 3000), 96, 4, _ONE_TILE | _ROOMY, one_layer=True, peer="ray"),
    "video": Workload(VISION, _videos, 16, 4, _ONE_TILE | _ROOMY, one_layer=True),
    "tiles": Workload(VISION, _tiles, 24, 4, _ROOMY, one_layer=True, own_process=True),
    "caption": Workload(VISION, _captions(640, 480), 24, 32, _ONE_TILE | _ROOMY, peer="ray"),
    "chat": Workload(TEXT, _chat, 96, 128, _ROOMY, peer="ray"),
    "transcribe": Workload(
        "openai/whisper-tiny", _speech, 48, 48, {"kv_cache_memory_bytes": 2 << 30}, "transcribe"
    ),
    "embed": Workload(EMBEDDER, _passages, 2000, 0, _NO_CACHE, "embed", peer="sbert"),
    "embed-short": Workload(
        EMBEDDER, _sentences, 30_000, 0, _NO_CACHE, "embed", True, own_process=True, peer="sbert"
    ),
    "vqa-sorted": Workload(VISION, _vqa, 16, 4, _VQA),
    "judge-sorted": Workload(TEXT, _judge, 12, 4, _JUDGE),
}


def write_rows(name: str, path: Path, scale: float = 1, seed: int = 0) -> None:
    workload = WORKLOADS[name]
    rows = workload.rows(random.Random(seed), max(round(workload.size * scale), 1))
    pq.write_table(
        pa.Table.from_pylist(rows), path, row_group_size=max(len(rows) // 16, 1), compression="none"
    )


def one_layer_model(name: str, folder: Path) -> str:
    """The model's real processor before next to no model: how a host looks to a fast GPU."""
    import torch
    from transformers import AutoConfig, AutoModel, AutoModelForImageTextToText

    shutil.copytree(name, folder, ignore=shutil.ignore_patterns("*.safetensors*"), dirs_exist_ok=True)
    config = AutoConfig.from_pretrained(name)
    encoder = getattr(config, "vision_config", config)
    config.get_text_config().num_hidden_layers = encoder.num_hidden_layers = 1
    encoder.update({"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 1})
    torch.manual_seed(0)
    kind = AutoModel if encoder is config else AutoModelForImageTextToText
    kind.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    return str(folder)


def job_of(workload: Workload, model: str, engine: dict[str, Any], rows: Path) -> dict[str, Any]:
    """The omni_batch job, less its source. Other contenders read their settings from it too."""
    job: dict[str, Any] = {"model": {"name": model}, "engine": engine}
    if workload.lookaheads:
        job["run"] = {"lookahead_rows": max(pq.read_metadata(rows).num_rows // workload.lookaheads, 1)}
    if workload.kind == "embed":
        return job | {"task": "embed", "prompt": {"text": "{{ text }}"}}
    job["sampling"] = {"temperature": 0, "max_tokens": workload.max_tokens}
    if workload.kind == "transcribe":
        return job | {"prompt": {"audio": "audio", "language": "en"}}
    job["sampling"]["ignore_eos"] = True  # so that every contender generates as many tokens
    media = {"image": {"images": "image"}, "video": {"video": "video", "video_frames": 8}}
    return job | {"prompt": {"user": "{{ text }}", **media.get(pq.read_schema(rows).names[0], {})}}

"""What pooled embeddings add to captioning, and what getting them in a second pass would cost."""

import argparse
import io
import json
import os
import statistics
import sys
import time
from pathlib import Path

import pyarrow.parquet as pq
from benchmarks.contenders import run_contender
from benchmarks.measure import measure, run_omni_batch
from benchmarks.workloads import VISION, WORKLOADS, job_of, write_rows
from PIL import Image

from omni_batch.worker.environment import ALLOCATOR

EMBEDDINGS = {"image": {"of": "encoder"}, "prompt": {"span": "prompt"}, "answer": {"span": "output"}}


def second_pass(folder: Path) -> None:
    """The same three vectors from transformers in bfloat16, since vLLM's pooling gives no encoder outputs."""
    import torch
    from transformers import AutoModel, AutoProcessor

    device = torch.accelerator.current_accelerator(check_available=True) or "cpu"
    model = AutoModel.from_pretrained(VISION, dtype=torch.bfloat16).to(device)
    processor = AutoProcessor.from_pretrained(VISION, do_image_splitting=False).image_processor
    (first,) = json.loads((folder / "tuned.result").read_text())
    started, vectors = time.monotonic(), []
    images = pq.read_table(folder / "rows.parquet")["image"].to_pylist()
    for image, prompt, answer in zip(images, first["prompts"], first["answers"], strict=True):
        pixels = processor([[Image.open(io.BytesIO(image))]], return_tensors="pt").to(device)
        with torch.inference_mode():
            output = model(torch.tensor([prompt + answer[:-1]], device=device), **pixels)
        spans = output.last_hidden_state[0].split([len(prompt), len(answer) - 1])
        vectors.append([states.mean(0).cpu() for states in (output.image_hidden_states[0], *spans)])
    (folder / "second.result").write_text(str(time.monotonic() - started))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scale", type=float, default=2)
    parser.add_argument("--repeats", type=int, default=2)
    parser.add_argument("--second-pass", action="store_true", help=argparse.SUPPRESS)
    parser.add_argument("--folder", type=Path, default=Path("out/benchmarks/embeddings"))
    options = parser.parse_args()
    folder = options.folder.resolve()
    if options.second_pass:
        return second_pass(folder)
    folder.mkdir(parents=True, exist_ok=True)
    write_rows("caption", rows := folder / "rows.parquet", options.scale)
    job = job_of(WORKLOADS["caption"], VISION, WORKLOADS["caption"].engine, rows) | {
        "source": {"path": str(rows)}
    }

    def seconds(job: dict[str, object]) -> float:
        return run_omni_batch(job, folder / "omni")[1]["timings"]["compute_s"]

    pairs = [(seconds(job), seconds(job | {"embeddings": EMBEDDINGS})) for _ in range(options.repeats)]
    plain, embedded = map(statistics.mean, zip(*pairs, strict=True))
    generating = run_contender("tuned", job, [rows])[0]["seconds"]
    command = [sys.executable, "-m", "benchmarks.embeddings", "--second-pass", "--folder", str(folder)]
    measure(command, folder / "second.log", os.environ | {"GLIBC_TUNABLES": ALLOCATOR})
    second = float((folder / "second.result").read_text())
    print(f"captions {plain:.1f} s, embedded {embedded:.1f} s: {embedded / plain - 1:+.1%} (runs: {pairs})")
    print(
        f"tuned vLLM {generating:.1f} s + second pass {second:.1f} s: {(generating + second) / embedded:.2f}x"
    )


if __name__ == "__main__":
    main()

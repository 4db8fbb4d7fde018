"""`task: likelihood` beside `LLM.generate` with `prompt_logprobs`, and a dump's speed with the engine out."""

import argparse
import json
import os
import random
import shutil
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
from benchmarks.contenders import our_dtype
from benchmarks.measure import measure
from benchmarks.overhead import WITHOUT_ENGINE
from benchmarks.workloads import TEXT, words

import omni_batch
from omni_batch.hardware import engine_runs_on_cpu, granted_cores
from omni_batch.worker.environment import ALLOCATOR

ENGINE = {"max_model_len": 2048}
ON_A_CPU = {"kv_cache_memory_bytes": 2 << 30, "enforce_eager": True, "block_size": 32}
TOP_K = 20
ROWS = {"endings": 64, "five-shot": 16, "perplexity": 128, "dump": 1200}
TARGETS = {"endings": "5x", "five-shot": "10x", "perplexity": "2x"}

Rows = list[dict[str, Any]]


def make_rows(name: str, count: int, seed: int) -> Rows:
    """A word is a token. Passages have 250 on average, and end all over a cache block."""
    rng = random.Random(f"{name}{seed}")
    if name in ("perplexity", "dump"):
        return [{"text": words(rng, 512)} for _ in range(count)]
    opening = "".join(f"{words(rng, 258)}\n\n" for _ in range(5)) if name == "five-shot" else ""
    return [
        {
            "text": opening + words(rng, rng.randint(234, 266)),
            "endings": [f" {words(rng, 8)}" for _ in range(4)],
        }
        for _ in range(count)
    ]


def one_layer_model(folder: Path) -> str:
    """The real vocabulary behind next to no model, as the head looks beside a GPU's fast layers."""
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

    torch.manual_seed(0)
    config = AutoConfig.from_pretrained(TEXT, num_hidden_layers=1)
    AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    AutoTokenizer.from_pretrained(TEXT).save_pretrained(folder)
    return str(folder)


def harness(file: Path) -> None:
    """As evaluation harnesses do it: a request of token ids for each ending, and no detokenising."""
    from vllm import LLM, SamplingParams

    order = json.loads(file.read_text())
    llm = LLM(order["model"], **order["engine"])
    encode, found = llm.get_tokenizer().encode, []
    for rows in order["runs"]:
        started, top_k = time.monotonic(), 1 if "endings" in rows[0] else TOP_K
        prompts, starts = [], []
        for row in rows:
            texts = [row["text"] + ending for ending in row.get("endings", [""])]
            prompts += [{"prompt_token_ids": encode(text)} for text in texts]
            starts += [len(encode(row["text"])) if "endings" in row else 1] * len(texts)
        params = SamplingParams(temperature=0, max_tokens=1, prompt_logprobs=top_k, detokenize=False)
        sums = [
            sum(
                each.prompt_logprobs[n][token].logprob
                for n, token in enumerate(each.prompt_token_ids[start:], start)
            )
            for each, start in zip(llm.generate(prompts, params, use_tqdm=False), starts, strict=True)
        ]
        found.append((time.monotonic() - started, sums))
    file.write_text(json.dumps(found))


def theirs(model: str, engine: dict[str, Any], runs: list[Rows], folder: Path) -> list[Any]:
    file, environment = folder / "harness.json", dict(os.environ)
    file.write_text(json.dumps({"model": model, "engine": engine, "runs": runs}))
    if engine_runs_on_cpu():
        environment |= {"GLIBC_TUNABLES": ALLOCATOR, "OMP_NUM_THREADS": str(granted_cores())}
        environment.setdefault("VLLM_ENABLE_V1_MULTIPROCESSING", "0")
    measure(
        [sys.executable, "-m", "benchmarks.likelihood", "--harness", str(file)],
        folder / "harness.log",
        environment,
    )
    return json.loads(file.read_text())


def ours(model: str, engine: dict[str, Any], runs: list[Rows], folder: Path) -> list[Any]:
    """The whole call is timed: planning, rendering, writing the parts and the report."""
    found = []
    with omni_batch.keep_engine():
        for rows in runs:
            job = {
                "task": "likelihood",
                "model": {"name": model},
                "engine": engine,
                "prompt": {"text": "{{ text }}"},
            }
            extra = {"prompt.choices": "endings"} if "endings" in rows[0] else {"sampling.logprobs": TOP_K}
            shutil.rmtree(folder / "out", ignore_errors=True)
            started = time.monotonic()
            summary = omni_batch.run(job, source={"data": rows}, output={"path": folder / "out"}, **extra)
            seconds = time.monotonic() - started
            sums = summary.dataset().to_table()["choice_logprobs" if "endings" in rows[0] else "logprob"]
            found.append((seconds, np.ravel(sums.to_pylist())))
    return found


def compare(model: str, names: list[str], scale: float, folder: Path) -> list[str]:
    engine = ENGINE | (ON_A_CPU if engine_runs_on_cpu() else {})
    engine["dtype"] = our_dtype({"model": model, "engine": engine, "prompt": {"text": "Any."}})
    sizes = [max(round(ROWS[name] * scale), 1) for name in names]
    warm_up = make_rows(names[0], 2, seed=1)
    runs = [warm_up, *(make_rows(name, size, seed=0) for name, size in zip(names, sizes, strict=True))]
    results = [run(model, engine, runs, folder)[1:] for run in (theirs, ours)]
    return [
        f"| {name} | {size} | {slow:.1f} | {fast:.1f} | {slow / fast:.1f}x | {TARGETS[name]} "
        f"| {np.abs(found / expected - 1).max():.2%} |"
        for name, size, (slow, expected), (fast, found) in zip(names, sizes, *results, strict=True)
    ]


def dump(scale: float, format: str, folder: Path) -> str:
    """Three layers of states in bfloat16, from the first row's result until the last part is on the disk."""
    rows, file, output = folder / "rows.jsonl", folder / "dump.yaml", folder / "dump"
    rows.write_text(
        "".join(json.dumps(row) + "\n" for row in make_rows("dump", max(round(ROWS["dump"] * scale), 1), 0))
    )
    job = {
        "task": "likelihood",
        "model": {"name": TEXT},
        "source": {"path": str(rows)},
        "prompt": {"text": "{{ text }}"},
        "sampling": {"logprobs": TOP_K},
        "embeddings": {"states": {"pool": "none", "layer": [2, 15, 27], "dtype": "bfloat16"}},
        "output": {"path": str(output), "format": format, "include": ["prompt_token_ids", "loss_mask"]},
    }
    file.write_text(json.dumps(job))
    shutil.rmtree(output, ignore_errors=True)
    program = WITHOUT_ENGINE.replace("benchmarks.no_engine", "benchmarks.no_engine_scores")
    measure([sys.executable, "-c", program, f"job={file}"], folder / "dump.log")
    summary = json.loads((output / "summary.json").read_text())
    seconds = summary["timings"]["total_s"] - summary["timings"]["startup_s"]
    megabytes = summary["tokens"]["prompt"] * 3 * 576 * 2 / 1e6
    stored = sum(part.stat().st_size for part in (output / "data").iterdir()) / 1e6
    shutil.rmtree(output)
    return (
        f"| {format} | {megabytes:,.0f} | {stored:,.0f} | {seconds:.1f} | {megabytes / seconds:,.0f} | 300 |"
    )


def disk_speed(folder: Path) -> float:
    """In MB/s. A row is written twice, to the journal and to its part, so a dump gets half at best."""
    block, started = os.urandom(32 << 20), time.monotonic()
    with tempfile.TemporaryFile(dir=folder) as file:
        for _ in range(16):
            file.write(block)
            os.fsync(file.fileno())
    return 16 * len(block) / 1e6 / (time.monotonic() - started)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=ROWS, default=list(ROWS))
    parser.add_argument("--scale", type=float, default=1, help="of the number of rows")
    parser.add_argument("--folder", type=Path, default=Path("out/benchmarks/likelihood"))
    parser.add_argument("--harness", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.harness:
        return harness(options.harness)
    folder, lines = options.folder.resolve(), []
    folder.mkdir(parents=True, exist_ok=True)
    if names := [name for name in ("endings", "five-shot") if name in options.only]:
        lines += compare(TEXT, names, options.scale, folder)
    if "perplexity" in options.only:
        lines += compare(one_layer_model(folder / "one-layer"), ["perplexity"], options.scale, folder)
    if lines:
        heading = "| workload | rows | vLLM, s | omni_batch, s | speed | target | largest difference |"
        lines = [heading, "| --- " * 7 + "|", *lines, ""]
    if "dump" in options.only:
        lines += ["| format | states, MB | on disk, MB | s | MB/s | target |", "| --- " * 6 + "|"]
        lines += [dump(options.scale, "arrow", folder), dump(options.scale / 4, "parquet", folder)]
        lines += ["", f"The disk takes {disk_speed(folder):,.0f} MB/s."]
    print("\n".join(lines))


if __name__ == "__main__":
    main()

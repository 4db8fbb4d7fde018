"""`model.endpoint`: its share of a server's best throughput, its own top speed, and a one-row job's time."""

import argparse
import asyncio
import json
import multiprocessing
import os
import random
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import aiohttp
import pyarrow as pa
import pyarrow.parquet as pq
from aiohttp import web
from benchmarks.contenders import our_dtype
from benchmarks.measure import run_omni_batch
from benchmarks.workloads import TEXT, words

# The `vllm` command asks for the version of the package `vllm`, and the CPU build has another name.
VLLM = (
    "import importlib.metadata as m, vllm; from vllm.platforms import current_platform; v = m.version;"
    "m.version = lambda name: vllm.__version__ if name == 'vllm' else v(name);"
    "from vllm.entrypoints.cli.main import main; main()"
)
SAMPLING = {"temperature": 0, "max_tokens": 16, "ignore_eos": True}
ANSWER = {
    "choices": [{"message": {"content": "word " * 16}, "finish_reason": "length"}],
    "usage": {"prompt_tokens": 40, "completion_tokens": 16},
}


def prompts(count: int, seed: int) -> list[str]:
    """Each run has its own, so that none finds them in the server's cache."""
    rng = random.Random(seed)
    return [f"{words(rng, 12)} {row}" for row in range(count)]


def answer_at_once(listening: socket.socket) -> None:
    async def answer(request: web.Request) -> web.Response:
        await request.read()
        return web.json_response(ANSWER)

    app = web.Application()
    app.router.add_post("/v1/chat/completions", answer)
    web.run_app(app, sock=listening, backlog=4096, print=None, access_log=None)


@contextmanager
def mock() -> Iterator[str]:
    with socket.create_server(("127.0.0.1", 0)) as listening:
        process = multiprocessing.get_context("fork").Process(target=answer_at_once, args=[listening])
        process.start()
        try:
            yield f"http://127.0.0.1:{listening.getsockname()[1]}/v1"
        finally:
            process.kill()


@contextmanager
def vllm_serve(model: str, log: Path) -> Iterator[str]:
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    options = ["--enforce-eager", "--max-model-len=512", f"--kv-cache-memory-bytes={2 << 30}"]
    options.append("--dtype=" + our_dtype({"model": model, "prompt": {"text": "Any."}}))
    command = [sys.executable, "-c", VLLM, "serve", model, "--host=127.0.0.1", f"--port={port}", *options]
    with log.open("w") as file:
        process = subprocess.Popen(command, stdout=file, stderr=file, start_new_session=True)
    try:
        while process.poll() is None:
            with suppress(OSError), socket.create_connection(("127.0.0.1", port)):
                break
            time.sleep(0.5)
        else:
            raise RuntimeError(f"vllm serve ended; see {log}")
        yield f"http://127.0.0.1:{port}/v1"
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)


async def bare_client(url: str, model: str, texts: list[str], concurrency: int) -> float:
    """Rows a second, with a fixed number of requests in flight and nothing written."""
    left, started = iter(texts), time.monotonic()

    async def ask(session: aiohttp.ClientSession) -> None:
        for text in left:
            body = {"model": model, "messages": [{"role": "user", "content": text}], **SAMPLING}
            async with session.post(f"{url}/chat/completions", json=body, raise_for_status=True) as response:
                await response.read()

    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
        await asyncio.gather(*(ask(session) for _ in range(concurrency)))
    return len(texts) / (time.monotonic() - started)


def job(url: str, model: str, texts: list[str], folder: Path) -> tuple[float, float]:
    """The command's seconds, and its rows a second from the first request on."""
    pq.write_table(pa.table({"text": texts}), folder / "rows.parquet")
    settings = {
        "model": {"name": model, "endpoint": url},
        "prompt": {"user": "{{ text }}"},
        "sampling": SAMPLING,
    }
    measured, summary = run_omni_batch(
        settings | {"source": {"path": str(folder / "rows.parquet")}}, folder / "out"
    )
    if summary["errors"]:
        raise RuntimeError(json.dumps(summary["error_causes"]))
    return measured.seconds, len(texts) / max(summary["timings"]["compute_s"], 0.001)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=TEXT)
    parser.add_argument("--rows", type=int, default=768, help="for each run on vllm serve; 0 for none")
    parser.add_argument("--concurrency", type=int, nargs="+", default=[64, 256, 768])
    parser.add_argument("--mock-rows", type=int, default=30_000)
    parser.add_argument("--folder", type=Path, default=Path("out/benchmarks/endpoint"))
    options = parser.parse_args()
    model, folder = options.model, options.folder
    folder.mkdir(parents=True, exist_ok=True)

    print("| | |\n| --- | --- |")
    with mock() as url:
        seconds = sorted(job(url, model, prompts(1, seed), folder)[0] for seed in range(3))[1]
        print(f"| a one-row job, median of 3 | {seconds:.2f} s |")
        seconds, rate = job(url, model, prompts(options.mock_rows, 0), folder)
        whole = options.mock_rows / seconds
        print(f"| a mock that answers at once | {rate:,.0f} rows/s; {whole:,.0f} with start-up |", flush=True)
    if not options.rows:
        return
    with vllm_serve(model, folder / "server.log") as url:
        asyncio.run(bare_client(url, model, prompts(min(options.rows, 128), -1), 128))  # warms it up
        rates = []
        for count in options.concurrency:
            rates.append(asyncio.run(bare_client(url, model, prompts(options.rows, count + 1), count)))
            print(
                f"| vllm serve, a bare client with {count} in flight | {rates[-1]:.1f} rows/s |", flush=True
            )
        _, rate = job(url, model, prompts(options.rows, 0), folder)
        print(f"| vllm serve, omni_batch | {rate:.1f} rows/s, {rate / max(rates):.1%} of the best |")


if __name__ == "__main__":
    main()

"""Independent answers to compare against: plain vLLM, and transformers in float32."""

import io
import os
import pickle
import subprocess
import sys

import av
import numpy as np
import pyarrow.parquet as pq
import soundfile
from PIL import Image

from omni_batch.config.load import ROOT

PLAIN_VLLM = """
import pickle, sys
from vllm import LLM, SamplingParams

model, engine, conversations, sampling = pickle.load(sys.stdin.buffer)
llm = LLM(model, enforce_eager=True, kv_cache_memory_bytes=1 << 28, **engine)
outputs = llm.chat(conversations, SamplingParams(**sampling))
with open(sys.argv[1], "wb") as file:
    pickle.dump([(each.prompt_token_ids, each.outputs[0].text) for each in outputs], file)
"""


def plain_vllm_chat(folder, model, engine, conversations, sampling):
    """(prompt token ids, answer) for each conversation, from `LLM.chat` in a process of its own."""
    subprocess.run(
        [sys.executable, "-c", PLAIN_VLLM, folder / "answers"],
        input=pickle.dumps((model, engine, conversations, sampling)),
        env=os.environ | {"VLLM_ENABLE_V1_MULTIPROCESSING": "0"},
        check=True,
    )
    return pickle.loads((folder / "answers").read_bytes())


def cosine(a, b):
    a, b = np.asarray(a, np.float64), np.asarray(b, np.float64)
    assert a.shape == b.shape
    return (a * b).sum(-1) / np.linalg.norm(a, axis=-1) / np.linalg.norm(b, axis=-1)


def assert_close(found, expected):
    """The same direction and length: for a matrix, as the median over its rows."""
    similarity = np.median(cosine(found, expected))
    assert similarity >= 0.995, f"cosine {similarity}"
    lengths = np.linalg.norm(np.float64(found), axis=-1) / np.linalg.norm(np.float64(expected), axis=-1)
    assert abs(np.median(lengths) - 1) < 0.05, f"length ratio {np.median(lengths)}"


def expected_embedding(states, prompt_length, span="prompt", pool="mean", **_):
    """`states` holds a row for every position that was an input."""
    chosen = {"prompt": states[:prompt_length], "output": states[prompt_length:], "all": states}[span]
    if not len(chosen):
        return None
    return {"mean": chosen.mean(0), "last": chosen[-1], "none": chosen}[pool]


def photos():
    """The demo's photographs, encoded, by name."""
    rows = pq.read_table(ROOT / "jobs/data/photos.parquet").to_pylist()
    return {row["name"]: row["image"]["bytes"] for row in rows}


def opened(encoded):
    return Image.open(io.BytesIO(encoded)).convert("RGB")


def encoded(image, format="PNG"):
    stream = io.BytesIO()
    image.save(stream, format)
    return stream.getvalue()


def tone(seconds, rate=16_000):
    """As a WAV file."""
    stream = io.BytesIO()
    soundfile.write(stream, 0.3 * np.sin(np.arange(round(seconds * rate)) / 5), rate, format="WAV")
    return stream.getvalue()


def movie(seconds, fps=10, rate=16_000):
    """An MP4 file that pans across a photograph, with a tone."""
    file, photo = io.BytesIO(), opened(photos()["astronaut"])
    with av.open(file, "w", format="mp4") as container:
        picture = container.add_stream("libx264", rate=fps, width=64, height=64)
        sound = container.add_stream("aac", rate=rate, layout="mono")
        for index in range(seconds * fps):
            container.mux(picture.encode(av.VideoFrame.from_image(photo.crop((index, 100, index + 64, 164)))))
        samples = soundfile.read(io.BytesIO(tone(seconds, rate)), dtype="float32")[0]
        frame = av.AudioFrame.from_ndarray(samples[None], format="fltp", layout="mono")
        frame.sample_rate = rate
        container.mux([*sound.encode(frame), *sound.encode(), *picture.encode()])
    return file.getvalue()

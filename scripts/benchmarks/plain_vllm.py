"""The script that people write today: read the rows, call vLLM once. Arguments: job file, result file."""

import io
import json
import sys
import time
from pathlib import Path

import pyarrow.parquet as pq
from PIL import Image

MOST_ENCODED_BYTES = 64 << 20
WHISPER_PROMPT = "<|startoftranscript|><|en|><|transcribe|><|notimestamps|>"


def conversation(row):
    image = (
        [{"type": "image_pil", "image_pil": Image.open(io.BytesIO(row["image"]))}] if "image" in row else []
    )
    return [{"role": "user", "content": [*image, {"type": "text", "text": row["text"]}]}]


def speech_prompt(row):
    import soundfile

    audio = soundfile.read(io.BytesIO(row["audio"]), dtype="float32")
    return {
        "encoder_prompt": {"prompt": "", "multi_modal_data": {"audio": audio}},
        "decoder_prompt": WHISPER_PROMPT,
    }


def main():
    from vllm import LLM, SamplingParams

    job = json.loads(Path(sys.argv[1]).read_text())
    llm = LLM(job["model"]["name"], **job["engine"])

    started = time.monotonic()
    rows = pq.read_table(job["source"]["path"]).to_pylist()
    if job.get("task") == "embed":
        outputs = llm.embed([row["text"] for row in rows])
    elif "audio" in job["prompt"]:
        outputs = llm.generate([speech_prompt(row) for row in rows], SamplingParams(**job["sampling"]))
    else:
        # One call, unless its decoded images would fill the memory.
        step = max(len(rows) * MOST_ENCODED_BYTES // Path(job["source"]["path"]).stat().st_size, 1)
        outputs = []
        for start in range(0, len(rows), step):
            outputs += llm.chat(
                list(map(conversation, rows[start : start + step])), SamplingParams(**job["sampling"])
            )
    seconds = time.monotonic() - started

    answers = [[] if job.get("task") == "embed" else list(each.outputs[0].token_ids) for each in outputs]
    result = {"seconds": seconds, "prompts": [each.prompt_token_ids for each in outputs], "answers": answers}
    Path(sys.argv[2]).write_text(json.dumps(result))


if __name__ == "__main__":
    main()

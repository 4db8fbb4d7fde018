"""What people write today: read the rows, call vLLM. Arguments: job file, result file, files of rows."""

import io
import json
import sys
import time
from pathlib import Path

import pyarrow.parquet as pq
from PIL import Image

MOST_ENCODED_BYTES = 64 << 20
WHISPER_PROMPT = "<|startoftranscript|><|en|><|transcribe|><|notimestamps|>"


def conversation(row, frames):
    images = [Image.open(io.BytesIO(row["image"]))] if "image" in row else []
    if "video" in row:
        from vllm.multimodal.media import ImageMediaIO, VideoMediaIO

        pixels, _ = VideoMediaIO(ImageMediaIO(), num_frames=frames).load_bytes(row["video"]).media
        images = map(Image.fromarray, pixels)
    parts = [{"type": "image_pil", "image_pil": image} for image in images]
    return [{"role": "user", "content": [*parts, {"type": "text", "text": row["text"]}]}]


def speech_prompt(row):
    import soundfile

    audio = soundfile.read(io.BytesIO(row["audio"]), dtype="float32")
    return {
        "encoder_prompt": {"prompt": "", "multi_modal_data": {"audio": audio}},
        "decoder_prompt": WHISPER_PROMPT,
    }


def compute(llm, job, file):
    from vllm import SamplingParams

    rows = pq.read_table(file).to_pylist()
    if job.get("task") == "embed":
        return llm.embed([row["text"] for row in rows], use_tqdm=False)
    params = SamplingParams(**job["sampling"])
    if "audio" in job["prompt"]:
        return llm.generate([speech_prompt(row) for row in rows], params, use_tqdm=False)
    # One call, unless its decoded images would fill the memory.
    step, outputs = max(len(rows) * MOST_ENCODED_BYTES // file.stat().st_size, 1), []
    for start in range(0, len(rows), step):
        chats = [conversation(row, job["prompt"].get("video_frames")) for row in rows[start : start + step]]
        outputs += llm.chat(chats, params, use_tqdm=False)
    return outputs


def main():
    from vllm import LLM

    job_file, result_file, *files = map(Path, sys.argv[1:])
    job, runs = json.loads(job_file.read_text()), []
    llm = LLM(job["model"]["name"], **job["engine"])
    for file in files:
        started = time.monotonic()
        outputs = compute(llm, job, file)
        seconds = time.monotonic() - started
        answers = [list(each.outputs[0].token_ids) if "sampling" in job else [] for each in outputs]
        runs.append(
            {"seconds": seconds, "prompts": [each.prompt_token_ids for each in outputs], "answers": answers}
        )
    result_file.write_text(json.dumps(runs))


if __name__ == "__main__":
    main()

"""The same job on Ray Data LLM. Arguments: job file, result file, files of rows."""

import base64
import json
import sys
import time
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

# Ray holds many batches of decoded images at once, so with large ones its default fills the memory.
DEFAULT_BATCH_SIZE, MOST_ENCODED_BYTES = 32, 10 << 20


def main():
    import ray
    import torch
    from ray.data.llm import build_processor, vLLMEngineProcessorConfig

    job_file, result_file, *files = map(Path, sys.argv[1:])
    job = json.loads(job_file.read_text())
    has_images, engine, on_cpu = "images" in job["prompt"], job["engine"], {}
    if not torch.cuda.is_available():
        engine = engine | {"distributed_executor_backend": "mp"}
        on_cpu = {"placement_group_config": {"bundle_per_worker": {"CPU": 1, "GPU": 0}}}
    # Each of its stages reserves a CPU, and with fewer than these it waits for ever.
    ray.init(num_cpus=max(8, torch.get_num_threads()), include_dashboard=False)

    def request(row):
        content = row["text"]
        if has_images:
            url = "data:image/jpeg;base64," + base64.b64encode(row["image"]).decode()
            content = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": content}]
        return {"messages": [{"role": "user", "content": content}], "sampling_params": job["sampling"]}

    def answer(row):
        return {
            "row": row["row"],
            "prompt": list(row["prompt_token_ids"]),
            "answer": list(row["generated_tokens"]),
            "arrived": row["metrics"]["arrival_time"],
            "done": time.time(),
        }

    table = pa.concat_tables(map(pq.read_table, files))
    table = table.append_column("row", pa.array(range(len(table))))
    config = vLLMEngineProcessorConfig(
        model_source=job["model"]["name"],
        engine_kwargs=engine,
        batch_size=min(max(len(table) * MOST_ENCODED_BYTES // table.nbytes, 1), DEFAULT_BATCH_SIZE),
        log_engine_metrics=False,
        prepare_multimodal_stage={"enabled": has_images, "chat_template_content_format": "openai"},
        **on_cpu,
    )
    blocks = [pa.Table.from_batches([batch]) for batch in table.to_batches(config.batch_size)]
    done = build_processor(config, preprocess=request, postprocess=answer)(
        ray.data.from_arrow(blocks)
    ).take_all()

    # One pipeline takes all the files. Its clock starts at the engine's first request, which leaves out what
    # Ray prepared while the model loaded, and is divided evenly: its batches span the files.
    size = len(done) // len(files)
    seconds = max(row["done"] for row in done) - min(row["arrived"] for row in done)
    done.sort(key=lambda row: row["row"])
    runs = [
        {
            "seconds": seconds / len(files),
            "prompts": [list(map(int, row["prompt"])) for row in done[run * size : (run + 1) * size]],
            "answers": [list(map(int, row["answer"])) for row in done[run * size : (run + 1) * size]],
        }
        for run in range(len(files))
    ]
    result_file.write_text(json.dumps(runs))


if __name__ == "__main__":
    main()

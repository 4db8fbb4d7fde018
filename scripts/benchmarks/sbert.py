"""The same embeddings from sentence-transformers. Arguments: job file, result file, files of rows."""

import json
import sys
import time
from pathlib import Path

import pyarrow.parquet as pq


def main():
    from sentence_transformers import SentenceTransformer

    job_file, result_file, *files = map(Path, sys.argv[1:])
    job, runs = json.loads(job_file.read_text()), []
    model = SentenceTransformer(
        job["model"]["name"], model_kwargs={"dtype": job["engine"].get("dtype", "auto")}
    )
    for file in files:
        started = time.monotonic()
        texts = pq.read_table(file)["text"].to_pylist()
        model.encode(texts, batch_size=128)
        seconds = time.monotonic() - started
        runs.append(
            {"seconds": seconds, "prompts": model.tokenizer(texts).input_ids, "answers": [[]] * len(texts)}
        )
    result_file.write_text(json.dumps(runs))


if __name__ == "__main__":
    main()

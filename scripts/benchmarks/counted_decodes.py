"""The worker of `no_engine`, whose render processes add a byte to a file for each image that they decode."""

import os

from benchmarks.no_engine import NoEngine

from omni_batch.media import decode
from omni_batch.worker.main import main

decode_image = decode.decode_image


def counted(*arguments):
    with open(os.environ["BENCHMARK_DECODES"], "ab") as file:
        file.write(b".")
    return decode_image(*arguments)


if __name__ == "__main__":
    decode.decode_image = counted
    main(NoEngine)

"""vLLM's scheduler, which also writes the time of each step and the number of requests that it has."""

import os
import time
from pathlib import Path

from vllm.v1.core.sched.scheduler import Scheduler


class WatchedScheduler(Scheduler):
    def __init__(self, *arguments, **options):
        super().__init__(*arguments, **options)
        self._steps = Path(os.environ["BENCHMARK_STEPS"], f"{os.getpid()}.steps")

    def schedule(self, *arguments, **options):
        with self._steps.open("a") as file:
            print(time.monotonic(), self.get_num_unfinished_requests(), file=file)
        return super().schedule(*arguments, **options)

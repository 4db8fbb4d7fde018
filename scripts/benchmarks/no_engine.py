"""A worker whose engine answers at once, to measure everything else. Rendering is real.

Logprobs and unpooled states, where the job asks for them, are as large as a real engine's.
"""

import pickle
import random

import numpy as np

from omni_batch.backend.messages import Report, Result
from omni_batch.columns.table import Answer
from omni_batch.worker.main import main


def logprobs(tokens, alternatives):
    rng = random.Random(0)

    def entry(rank):
        token = rng.randrange(50_000)
        return {"token_id": token, "token": f"t{token}", "logprob": -rank * rng.random(), "rank": rank}

    return [entry(1) | {"top": [entry(rank + 1) for rank in range(alternatives)]} for _ in range(tokens)]


class NoEngine:
    busy = False

    def __init__(self, launch, renderer):
        self._arrived, self._results = [], []
        stage = launch.settings.stage
        self._unpooled = [name for name, each in stage.embeddings.items() if each.pool == "none"]
        self._width = renderer.model_config.get_hidden_size()
        self._tokens, self._logprobs = 4, None
        if "logprobs" in launch.settings.include:
            self._tokens = stage.sampling["max_tokens"]
            self._logprobs = pickle.dumps(logprobs(self._tokens, stage.sampling["logprobs"]))

    def add(self, request):
        self._arrived.append(request)

    def step(self):
        arrived, self._arrived = self._arrived, []
        self._results += [Result(request.request_id, [self._sample(request)]) for request in arrived]
        return [request.request_id for request in arrived]

    def collect(self):
        results, self._results = self._results, []
        return Report(results)

    def _sample(self, request):
        length = len(request.pieces[0]["prompt_token_ids"])
        answer = Answer("A short answer.", num_prompt_tokens=length, num_output_tokens=self._tokens)
        if self._logprobs:
            answer.logprobs = pickle.loads(self._logprobs)  # objects of its own, as a real answer has
        if self._unpooled:
            states = np.full((length, self._width), request.request_id, np.float32)
            answer.embeddings = dict.fromkeys(self._unpooled, states)
        return answer


if __name__ == "__main__":
    main(NoEngine)

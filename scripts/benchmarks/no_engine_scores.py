"""A worker whose engine scores at once, with made-up states. All that follows the engine is real."""

import numpy as np

from omni_batch.backend.messages import Report, Result
from omni_batch.worker.main import main


class NoEngine:
    busy = False

    def __init__(self, launch, renderer):
        from omni_batch.engine.outputs import Outputs
        from omni_batch.vectors import narrowed

        self._stage, self._outputs = launch.settings.stage, Outputs(renderer, launch.settings, None)
        self._width = renderer.model_config.get_hidden_size()
        # Far more than a compressor looks back over, so that it gains only what it would on real states.
        self._rng = np.random.default_rng(0)
        self._numbers = narrowed(self._rng.standard_normal(1 << 24, np.float32))
        self._arrived, self._results = [], []

    def add(self, request):
        self._arrived.append(request)

    def step(self):
        arrived, self._arrived = self._arrived, []
        for request in arrived:
            answer = self._outputs.answer([], [self._captured(request)], None, request)
            self._results.append(Result(request.request_id, [answer]))
        return [request.request_id for request in arrived]

    def collect(self):
        results, self._results = self._results, []
        return Report(results)

    def _captured(self, request):
        from omni_batch.engine.scoring import SCORES

        length, scored = len(request.scored.context), int(request.scored.mask.sum())
        top = self._rng.random((scored, self._stage.top_k), np.float32)
        found = {SCORES: [top[:, 0].tobytes(), (top * 49_152).astype(np.int32).tobytes(), top.tobytes()]}
        for name, embedding in self._stage.embeddings.items():
            width = self._width * len(embedding.layers)
            start = self._rng.integers(len(self._numbers) - length * width)
            found[name] = [(length, self._numbers[start : start + length * width].tobytes(), width)]
        return found


if __name__ == "__main__":
    main(NoEngine)

"""A worker whose engine answers at once, to measure everything else. Rendering is real."""

from omni_batch.records import Result
from omni_batch.worker.main import main


class NoEngine:
    busy = False

    def __init__(self, launch, renderer):
        self._arrived, self._results = [], []

    def add(self, request):
        self._arrived.append(request)

    def step(self):
        arrived, self._arrived = self._arrived, []
        for request in arrived:
            counts = {"num_prompt_tokens": len(request.pieces[0]["prompt_token_ids"]), "num_output_tokens": 4}
            self._results.append(Result(request.task_id, [{"generation": "A short answer.", **counts}]))
        return [request.task_id for request in arrived]

    def collect(self):
        results, self._results = self._results, []
        return results


if __name__ == "__main__":
    main(NoEngine)

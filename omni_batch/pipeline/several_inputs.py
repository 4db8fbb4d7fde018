"""A request with several inputs to embed or score: a request for each, and each answer as a sample."""

from dataclasses import replace

from omni_batch.backend.messages import Result
from omni_batch.pipeline.groups import Step, Steps
from omni_batch.records import Prompt


def input_by_input(prompt: Prompt, seed_suffix: str = "") -> Steps:
    results = yield [Step(each, seed_suffix) for each in single_inputs(prompt)]
    if failed := next((result for result in results if result.error), None):
        return failed
    return Result(results[0].request_id, [result.samples[0] for result in results])


def single_inputs(prompt: Prompt) -> list[Prompt]:
    if not prompt.inputs:
        return [prompt]
    sampling = {key: value for key, value in (prompt.sampling or {}).items() if key != "n"}
    return [replace(prompt, inputs=None, sampling=sampling or None, **each) for each in prompt.inputs]

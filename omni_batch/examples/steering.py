"""A logits processor that reads tensors from each row's `additional_information`; see jobs/steer.yaml.

vLLM's two model runners have different interfaces for this: V2 on GPUs, V1 on CPUs. The class meets both.
"""

from contextlib import suppress
from typing import Any

import torch
from vllm import SamplingParams
from vllm.v1.worker.gpu.sample import logits_processor as v2

from omni_batch.omni import additional_information

INTERFACES = [v2.LogitsProcessor]
with suppress(ImportError):  # vLLM 0.36 has no V1
    from vllm.v1.sample import logits_processor as v1
    from vllm.v1.sample.logits_processor.builtin import process_dict_updates

    INTERFACES.append(v1.LogitsProcessor)


class Steering(*INTERFACES):  # type: ignore[misc]
    """Adds the row's `boosts` to the logits of its `token_ids`."""

    def __init__(self, *_: Any) -> None:
        self._rows: dict[int, Any] = {}  # by the request's place in the runner

    def apply(self, logits: torch.Tensor, step: Any = None) -> torch.Tensor:
        places = range(len(logits)) if step is None else step.idx_mapping_np.tolist()
        for row, place in zip(logits, places, strict=True):
            if (steering := self._rows.get(place)) is not None:
                token_ids, boosts = steering
                row[token_ids] += boosts.to(row)
        return logits

    def add_request(self, place: int, params: SamplingParams) -> bool:  # V2
        self._rows[place] = _steering(params)
        return self._rows[place] is not None

    def update_state(self, update: Any) -> None:  # V1
        process_dict_updates(self._rows, update, lambda params, *_: _steering(params))

    def is_argmax_invariant(self) -> bool:  # V1
        return False


def _steering(params: SamplingParams) -> tuple[torch.Tensor, torch.Tensor] | None:
    given = additional_information(params)
    if "boosts" not in given:
        return None
    return torch.as_tensor(given["token_ids"]).long(), torch.as_tensor(given["boosts"])

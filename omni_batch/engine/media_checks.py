"""Checks that all of a row's media reached its rendered prompt."""

from collections.abc import Callable
from typing import Any

import numpy as np
from vllm.inputs import split_enc_dec_input
from vllm.multimodal.inputs import nested_tensors_equal

from omni_batch.errors import RowError

# Longer than the remainder that a feature extractor drops after its last whole frame.
TAIL_S = 0.2
# No model listens for less.
SHORTEST_LIMIT_S = 5.0


def check_placeholders(piece: dict[str, Any], given: dict[str, list[Any]]) -> None:
    """Some of vLLM's processors skip this, and the model then answers without the item."""
    places = split_enc_dec_input(piece)[1].get("mm_placeholders", {})
    for modality, items in given.items():
        placed = sum(place.length > 0 for place in places.get(modality, ()))
        if placed < len(items):
            raise RowError(
                "render",
                f"the prompt has a place for {placed} of the row's {len(items)} {modality} items. "
                "The chat template, or a raw prompt, must hold the model's placeholder for each.",
            )


class ClipCheck:
    """Many audio processors cut a clip at 30 s and say nothing, and others take any length.

    So the end of a clip that is longer than any before it is changed, to see whether its features change.
    """

    def __init__(self) -> None:
        self._heard_s = SHORTEST_LIMIT_S

    def __call__(
        self, piece: dict[str, Any], extras: dict[str, Any], render: Callable[[dict[str, Any]], Any]
    ) -> None:
        data, ids = extras["multi_modal_data"], extras["multi_modal_uuids"]
        for index, clip in enumerate(data.get("audio", ())):
            if not isinstance(clip, tuple) or (seconds := len(clip[0]) / clip[1]) <= self._heard_s:
                continue
            samples, tail = clip[0].copy(), round(TAIL_S * clip[1])
            samples[-tail:] = np.random.default_rng(0).uniform(-0.5, 0.5, tail)
            clips, names = list(data["audio"]), list(ids["audio"])
            clips[index], names[index] = (samples, clip[1]), f"{names[index]}-changed"
            changed = {
                "multi_modal_data": data | {"audio": clips},
                "multi_modal_uuids": ids | {"audio": names},
            }
            if nested_tensors_equal(_features(piece, index), _features(render(extras | changed), index)):
                raise RowError(
                    "render",
                    f"the model would not hear the end of this {seconds:.1f} s clip. Cut it into shorter "
                    "clips, or give prompt.audio with no other prompt, which transcribes any length.",
                )
            self._heard_s = seconds


def _features(piece: dict[str, Any], index: int) -> list[Any]:
    return list(split_enc_dec_input(piece)[1]["mm_kwargs"]["audio"][index].get_data().values())

"""What goes into a request's hash besides its prompt, and how numbers are written for it."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

from blake3 import blake3

from omni_batch.errors import RowError
from omni_batch.records import Prompt

# A plan with no `hash_version` has version 1, which hashed 0 and 0.0 differently.
HASH_VERSION = 2

# A stage as plan.json holds it.
StoredStage = Mapping[str, Any]


@dataclass(frozen=True)
class Hashing:
    """How the requests of one stage are hashed in one output folder."""

    salt: bytes
    is_version_1: bool

    @classmethod
    def of(cls, identity: Mapping[str, Any], version_1: StoredStage | None = None) -> Self:
        """From a stage's `result_identity`. With `version_1`, as it would be in that stage's folder."""
        identity = dict(identity)
        for key, normalised in (("engine", _normalised), ("sampling", _normalised_sampling)):
            values = identity[key]
            identity[key] = normalised(values) if version_1 is None else _written_as(values, version_1[key])
        return cls(blake3(json.dumps(identity, sort_keys=True).encode()).digest(), version_1 is not None)

    def prepared(self, prompt: Prompt | RowError) -> Prompt | RowError:
        """The prompt as it is to be hashed."""
        if isinstance(prompt, RowError) or not prompt.sampling or self.is_version_1:
            return prompt
        return replace(prompt, sampling=_normalised_sampling(prompt.sampling))


def version_1_stages(record: Mapping[str, Any]) -> list[StoredStage] | None:
    """The stages of a stored plan, if its hashes are of version 1."""
    return None if "hash_version" in record else record["job"]["stages"]


def _normalised_sampling(sampling: dict[str, Any]) -> dict[str, Any]:
    """A schema's numbers stay, since `const: 1.0` and `const: 1` give different answers."""
    return {key: each if key == "structured_outputs" else _normalised(each) for key, each in sampling.items()}


def _normalised(value: Any) -> Any:
    """With whole numbers as integers."""
    if isinstance(value, dict):
        return {key: _normalised(each) for key, each in value.items()}
    if isinstance(value, list):
        return list(map(_normalised, value))
    return int(value) if isinstance(value, float) and value.is_integer() and abs(value) < 2**53 else value


def _written_as(value: Any, other: Any) -> Any:
    """`value`, with each number that equals its counterpart in `other` given that one's type."""
    if isinstance(value, dict) and isinstance(other, dict):
        return {key: _written_as(each, other.get(key)) for key, each in value.items()}
    if isinstance(value, list) and isinstance(other, list) and len(value) == len(other):
        return list(map(_written_as, value, other, strict=True))
    return other if {type(value), type(other)} == {int, float} and value == other else value

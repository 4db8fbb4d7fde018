"""What the main loop needs of a backend. `Worker` runs vLLM here, and `Endpoint` asks servers."""

from collections.abc import Sequence
from typing import Protocol

from omni_batch.backend.messages import Report, Work
from omni_batch.columns.table import Widths
from omni_batch.errors import RunError


class BackendLost(RunError):
    """It died or hung, and every request that it had not answered must be sent to its successor."""

    def __init__(self, cause: str, suspects: Sequence[Work] | None = None) -> None:
        super().__init__(cause)
        self.suspects = suspects  # None if any request in flight may be to blame


class Backend(Protocol):
    """No method waits for the model, so a frozen one cannot freeze the runner."""

    widths: Widths | None  # known once it has accepted the stage
    loaded: bool

    @property
    def has_room(self) -> bool: ...

    @property
    def is_rendering(self) -> bool:
        """If so, an idle engine is waiting for the backend itself, and not for the source."""

    def submit(self, works: list[Work]) -> None: ...

    def poll(self, timeout_s: float, expecting: bool) -> list[Report]:
        """What has come in. Raises `BackendLost`; if `expecting` results, also after a long silence."""

    def wait_for_widths(self) -> Widths: ...

    def close(self) -> None: ...

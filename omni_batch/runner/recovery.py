"""After a worker is lost: what to send again, and how to find a row that keeps killing it."""

from collections import Counter, deque
from collections.abc import Callable

from omni_batch.backend.messages import Result
from omni_batch.config import Stage
from omni_batch.errors import RowError, RunError
from omni_batch.pipeline.order import Request
from omni_batch.records import Media, Prompt, Tensor

# Each further loss narrows the suspects by this factor. A restart costs far more than a few small batches.
NARROWING = 8
# An engine that cannot even start seldom does better the fourth time.
FAILED_STARTS = 3


class Recovery:
    """Most losses are nobody's fault, so rows are simply sent again. Rows present at two are suspects.

    Suspects run in ever smaller waves, with nothing else in flight. A row that twice kills a worker on its
    own is guilty, but is written as an error only once the engine has shown that it still works: on the
    prompt that last succeeded, sent again as a request with no rows.
    """

    def __init__(self, max_restarts: int, harmless: Prompt | None = None) -> None:
        self.again: deque[list[Request]] = deque()
        self._max_restarts, self._harmless = max_restarts, harmless
        self._waves: deque[list[Request]] = deque()
        self._isolating = False
        self._in_a_row = self._failed_starts = 0
        self._present: Counter[int] = Counter()
        self._alone: Counter[int] = Counter()
        self._guilty: list[tuple[Request, str]] = []

    @property
    def has_work(self) -> bool:
        return bool(self.again or self._waves)

    @property
    def undecided_cause(self) -> str | None:
        return self._guilty[0][1] if self._guilty else None

    def next_batch(self, fresh: Callable[[], list[Request] | None], is_idle: bool) -> list[Request] | None:
        """What to send now, if anything. `fresh` gives rows that have not been sent yet."""
        if (self._waves or self._isolating) and not is_idle:
            return None
        self._isolating = bool(self._waves)
        if self._waves:
            return self._waves.popleft()
        return self.again.popleft() if self.again else fresh()

    def note_loss(
        self, cause: str, in_flight: list[Request], suspects: list[Request], was_loaded: bool
    ) -> None:
        self._in_a_row += 1
        self._failed_starts = 0 if was_loaded or suspects else self._failed_starts + 1
        if self._in_a_row > self._max_restarts or self._failed_starts >= FAILED_STARTS:
            raise RunError(f"{cause}. Gave up after {self._in_a_row} tries in a row.")
        self._present.update(request.id for request in suspects)
        repeated = [request for request in suspects if self._present[request.id] > 1]
        if innocent := sorted(set(in_flight) - set(repeated), key=lambda request: request.id):
            self.again.append(innocent)
        if len(suspects) == 1 and suspects[0].positions:
            self._alone[suspects[0].id] += 1
            if self._alone[suspects[0].id] > 1:
                self._guilty.append((suspects[0], cause))
                self._waves.reverse()  # its neighbours may share its fault
                self._waves.extendleft([[Request(self._harmless, [])]] if self._harmless else [])
                return
        size = -(-len(repeated) // NARROWING) or 1
        self._waves.extendleft(repeated[start : start + size] for start in range(0, len(repeated), size))

    def note_success(self, request: Request) -> list[tuple[Request, Result]]:
        """The engine works. Returns the rows that may now be blamed."""
        self._in_a_row, self._harmless = 0, request.valid_prompt
        guilty, self._guilty = self._guilty, []
        return [
            (each, Result(each.id, error=RowError("engine", f"this row kept ending its worker: {cause}")))
            for each, cause in guilty
        ]


def harmless_prompt(stage: Stage) -> Prompt:
    """For a resumed job, where rows have succeeded but none may be left to show that the engine works."""
    if stage.prompt.transcribes:
        return Prompt(media=(Media("audio", Tensor(bytes(6400), (1600,), "float32"), digest="silence"),))
    if stage.kind.generates:
        return Prompt(text="Hello", sampling={"max_tokens": 1, "min_tokens": 0})
    return Prompt(text="Hello, world", text_pair="Hello" if stage.kind.takes_pair else None)

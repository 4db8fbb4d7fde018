"""How many requests a server gets at once.

A batching server loses nothing by a queue and much by an empty place, so the limit errs on the high side
until the server objects. A round is as many answers as the limit.
"""

FIRST = 32
# vLLM's usual batch. A long answer takes minutes, so the limit gets this far without waiting for any.
UNMEASURED, DOUBLING_S = 256, 0.1
WORTHWHILE_GAIN = 1.1
# After a round that gained nothing. Noise may have hidden a gain, so in time the limit is tried higher.
FORGETTING = 0.99
SHORT_ROUND_S = 60
AFTER_OVERLOAD = 0.7


class Concurrency:
    def __init__(self, most: int, now: float) -> None:
        self.limit, self._most = min(FIRST, most), most
        self._changed_at = self._round_began = now
        self._answers = self._tokens = 0
        self._was_full = self._was_overloaded = False
        self._rate_to_beat = 0.0

    def has_room(self, in_flight: int, now: float) -> bool:
        if in_flight >= self.limit:
            self._was_full = True
            if self.limit < UNMEASURED and not self._was_overloaded and now - self._changed_at > DOUBLING_S:
                self._set(2 * self.limit, now)
        return in_flight < self.limit

    def note_answer(self, tokens: int, now: float) -> None:
        self._answers, self._tokens = self._answers + 1, self._tokens + max(tokens, 1)
        if self._answers < self.limit:
            return
        seconds, limit = max(now - self._round_began, 1e-6), self.limit
        if self._was_full and self._was_overloaded:
            limit += max(limit // 16, 1)
        elif self._was_full and self._tokens / seconds > WORTHWHILE_GAIN * self._rate_to_beat:
            self._rate_to_beat, limit = self._tokens / seconds, 2 * limit
        elif self._was_full and seconds < SHORT_ROUND_S:
            self._rate_to_beat *= FORGETTING
        self._set(limit, now)

    def note_overload(self, in_flight: int, now: float) -> None:
        self._was_overloaded = True
        self._set(int(min(self.limit, in_flight) * AFTER_OVERLOAD), now)

    def _set(self, limit: int, now: float) -> None:
        self.limit, self._changed_at, self._round_began = max(min(limit, self._most), 1), now, now
        self._answers, self._tokens, self._was_full = 0, 0, False

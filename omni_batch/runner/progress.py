"""This invocation's counts and timings, and their display."""

import sys
import threading
import time
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any

from tqdm import tqdm

from omni_batch.backend.messages import Result
from omni_batch.records import Filtered
from omni_batch.text import visible

PLAIN_LINE_INTERVAL_S = 30
# How many points of throughput over time to keep, however long the job.
TIMELINE_POINTS = 200


class _Bar(tqdm):
    """tqdm's own lock is a named semaphore, for which Python would start a further process."""

    _lock = threading.RLock()


class Meter:
    """Shows one bar on a terminal, and a plain line now and then elsewhere."""

    def __init__(self, publish: Callable[[dict[str, Any]], None]) -> None:
        self._publish = publish
        self._created = time.monotonic()
        self._counts: Counter[str] = Counter()
        self._seconds: dict[str, float] = dict.fromkeys(("reuse", "startup", "compute"), 0.0)
        self._waited: dict[str, float] = dict.fromkeys(("read", "render", "write"), 0.0)
        self._write_delay_s = 0.0
        self._timeline: list[tuple[float, int, int]] = []
        self._timeline_step_s = 1.0
        self._replica_failures: list[dict[str, Any]] = []
        self._bar: _Bar | None = None

    def begin(self, name: str, total: int, committed: Any, retrying: bool, reusing: bool = False) -> None:
        """`committed` is the ledger's progress over the rows of the stage that now begins."""
        self.close()
        self._name, self._total = name, total
        self.successes = committed.rows - committed.errors
        self._errors = 0 if retrying else committed.errors
        self._filtered = 0
        self._at_start = (self._done, self._counts["tokens"], self._seconds["compute"])
        self._ticked = self._shown = self._printed = time.monotonic()
        phase = "reuse" if reusing else "startup"
        if sys.stderr.isatty():
            layout = "{percentage:3.0f}%|{bar}| {desc}"
            self._bar = _Bar(total=total, initial=self._done, bar_format=layout, dynamic_ncols=True)
        else:
            self._say(self._line(phase))

    @property
    def remaining(self) -> int:
        return self._total - self._done

    def count(self, result: Result, rows: int, copies: int) -> None:
        """`copies` rows or branches got this result. A row with branches is counted with its last."""
        self._counts["rows"] += rows
        if isinstance(result.error, Filtered):
            self._filtered += rows
            return
        if result.error:
            self._errors += rows
            self._counts["rows_computed"] += result.error.stage == "engine"
            return
        self.successes += rows
        self._counts["rows_computed"] += 1
        self._counts["rows_deduplicated"] += copies - 1
        for sample in result.samples:
            self._counts["tokens"] += (sample.num_prompt_tokens or 0) + (sample.num_output_tokens or 0)

    def count_reused(self, rows: int, show: bool = True) -> None:
        """Copied rows are done, and have no part in the engine's rates."""
        self.successes += rows
        self._counts["rows_reused"] += rows
        self._at_start = (self._done, *self._at_start[1:])
        if show:
            self._show("reuse")

    def note_write(self, seconds: float) -> None:
        self._write_delay_s = seconds

    def note_wait(self, seconds: float, stage: str) -> None:
        """The engine had nothing to do. While the runner was held up writing, that was why."""
        for_write = min(seconds, self._write_delay_s)
        self._write_delay_s -= for_write
        self._waited["write"] += for_write
        self._waited[stage] += seconds - for_write

    def note_load(self, load: Mapping[str, int]) -> None:
        self._counts.update(load)

    def note_restart(self, cause: str) -> None:
        self._counts["restarts"] += 1
        self._say(f"{cause}; restarting the worker")

    def note_failed_replica(self, index: int, cause: str) -> None:
        self._counts["replicas_failed"] += 1
        self._replica_failures.append({"replica": index, "cause": cause})
        self._say(f"going on without replica {index}: {cause}")

    def show(self, loaded: bool) -> None:
        self._show("compute" if loaded else "startup")

    def _show(self, phase: str) -> None:
        now = time.monotonic()
        self._seconds[phase] += now - self._ticked
        self._ticked = now
        if now - self._shown < 0.25:
            return
        self._shown = now
        self._extend_timeline(now - self._created)
        rate, _ = self._rates()
        self._publish(
            {"stage": self._name, "rows": self._done, "errors": self._errors, "rows_per_s": round(rate, 3)}
        )
        if self._bar is not None:
            self._bar.n = self._done
            self._bar.set_description_str(self._line(phase))
        elif now - self._printed > PLAIN_LINE_INTERVAL_S:
            self._printed = now
            self._say(self._line(phase))

    def close(self) -> None:
        if self._bar is not None:
            self._bar.n = self._done
            self._bar.set_description_str(self._line("compute"))
            self._bar.close()
            self._bar = None

    def figures(self) -> dict[str, Any]:
        compute = self._seconds["compute"]
        timings = {
            "total_s": round(time.monotonic() - self._created, 2),
            "reuse_s": round(self._seconds["reuse"], 3),
            "startup_s": round(self._seconds["startup"], 2),
            "compute_s": round(compute, 3),
            "rows_per_s": round(self._counts["rows"] / compute, 3) if compute else None,
            "tokens_per_s": round(self._counts["tokens"] / compute, 1) if compute else None,
            "engine_waited": {
                stage: round(min(seconds / compute, 1), 4) if compute else 0
                for stage, seconds in self._waited.items()
            },
            "timeline": self._timeline,
        }
        counts = ("rows_computed", "rows_deduplicated", "rows_reused", "restarts", "replicas_failed")
        return {
            **{key: self._counts[key] for key in counts},
            "replica_failures": self._replica_failures,
            "timings": timings,
            "engine": {
                "cache_hit_rate": self._ratio("cached_tokens", "prompt_tokens"),
                "mean_batch_size": self._ratio("stepped", "steps"),
                "preemptions": self._counts["preemptions"],
            },
        }

    def _ratio(self, part: str, whole: str) -> float | None:
        return round(self._counts[part] / self._counts[whole], 4) if self._counts[whole] else None

    @property
    def _done(self) -> int:
        return self.successes + self._errors + self._filtered

    def _rates(self) -> tuple[float, float]:
        rows, tokens, seconds = self._at_start
        elapsed = max(self._seconds["compute"] - seconds, 1)
        return (self._done - rows) / elapsed, (self._counts["tokens"] - tokens) / elapsed

    def _line(self, phase: str) -> str:
        line = f"{self._name + ': ' if self._name else ''}{self._done:,}/{self._total:,} rows"
        if phase != "compute":
            return f"{line}, {'copying earlier answers' if phase == 'reuse' else 'loading the model'}"
        rows, tokens = self._rates()
        left = tqdm.format_interval(self.remaining / rows) if rows else "?"
        return f"{line}, {rows:,.2f} rows/s, {tokens:,.0f} tokens/s, {self._errors:,} errors, {left} left"

    def _say(self, line: str) -> None:
        _Bar.write(visible(line), file=sys.stderr)

    def _extend_timeline(self, seconds: float) -> None:
        if self._timeline and seconds - self._timeline[-1][0] < self._timeline_step_s:
            return
        self._timeline.append((round(seconds, 1), self._counts["rows"], self._counts["tokens"]))
        if len(self._timeline) > TIMELINE_POINTS:
            self._timeline, self._timeline_step_s = self._timeline[::2], 2 * self._timeline_step_s

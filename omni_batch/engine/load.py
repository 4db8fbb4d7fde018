"""Counts that explain a slow job: batch sizes, prefix cache hits and preemptions."""

from collections import Counter
from typing import Any

from vllm.v1.engine import EngineCoreEventType


class Load:
    def __init__(self, llm: Any) -> None:
        """`llm` was started with statistics on, without which its scheduler does not report preemptions."""
        self._counts: Counter[str] = Counter()
        # The client's own statistics cost time for every token, and nothing reads them.
        llm.log_stats, llm.logger_manager = False, None
        llm.collect_stats = llm.output_processor.tracing_enabled
        self._next_step, llm.engine_core.get_output = llm.engine_core.get_output, self._counted_step

    def note_finished(self, output: Any) -> None:
        self._counts["prompt_tokens"] += len(output.prompt_token_ids or ())
        self._counts["cached_tokens"] += output.num_cached_tokens or 0

    def take(self) -> Counter[str]:
        counts, self._counts = self._counts, Counter()
        return counts

    def _counted_step(self) -> Any:
        step = self._next_step()
        events = [event.type for output in step.outputs if output.events for event in output.events]
        self._counts["preemptions"] += events.count(EngineCoreEventType.PREEMPTED)
        self._counts["steps"] += bool(step.outputs)
        self._counts["stepped"] += len(step.outputs)
        return step

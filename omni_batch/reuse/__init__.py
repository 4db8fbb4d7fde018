"""`run.reuse`: copy the answers to unchanged requests from earlier outputs."""

from omni_batch.reuse.index import check_reuse, count_reusable

__all__ = ["check_reuse", "count_reusable"]

"""report.html: one self-contained page about a job, made from its summary and a bounded sample."""

from omni_batch.export.report.page import write_report

__all__ = ["write_report"]

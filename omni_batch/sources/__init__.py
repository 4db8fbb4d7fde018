"""Files, hub datasets and Python data as Arrow batches, media undecoded, each row known by its index."""

from omni_batch.sources.source import Source, SourceFile, open_source

__all__ = ["Source", "SourceFile", "open_source"]

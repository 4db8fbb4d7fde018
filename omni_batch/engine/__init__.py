"""vLLM's life cycle, rendering for it, and capture inside it. Imported in the worker only."""

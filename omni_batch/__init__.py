"""Batch offline inference on vLLM."""

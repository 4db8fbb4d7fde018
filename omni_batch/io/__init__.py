"""Plumbing that any layer may use: folders, retries, child processes and the memory budget."""

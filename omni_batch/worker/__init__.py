"""The worker: one engine and its render processes, started and watched by the runner."""

"""The light process that reads, schedules and commits rows, and supervises the worker that computes them."""

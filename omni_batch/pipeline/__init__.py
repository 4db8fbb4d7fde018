"""From source rows to ordered batches of requests, and from their results to output rows."""

"""Arrow to and from Python: plain values, tensors and awkward types."""

"""Media: from a cell to bytes (`cells`, `fetch`), and from bytes to pixels, samples and frames (`decode`)."""

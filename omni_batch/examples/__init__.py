"""Code that the bundled jobs name."""

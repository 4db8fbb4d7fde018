"""The output folder: its schema, journal, part files, locks, summary and card."""

"""The output's columns: one table of them, and the schema that a job makes from it."""

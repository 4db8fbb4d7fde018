"""The journal, parts and leases of an output folder. It knows of row counts, and nothing of jobs."""

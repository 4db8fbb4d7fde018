"""Where workers run: side by side on this machine, on Ray, or as a Slurm array."""

"""All that is particular to an engine on a CPU."""

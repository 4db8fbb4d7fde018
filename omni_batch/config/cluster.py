"""Where a job's workers run."""

from typing import Literal

from pydantic import PositiveInt

from omni_batch.config.section import Section


class ClusterConfig(Section):
    kind: Literal["local", "ray", "slurm"] = "local"
    """Set by choosing `cluster=local`, `cluster=ray` or `cluster=slurm`."""
    replicas: PositiveInt | None = None
    """Engines to run side by side; by default as many as the GPUs allow."""

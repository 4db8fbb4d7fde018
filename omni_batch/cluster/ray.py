"""Replicas on a Ray cluster, each in a placement group with all the GPUs of its engine."""

import os
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import ray
from ray.exceptions import RayError
from ray.util.placement_group import placement_group, remove_placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from omni_batch.cluster.devices import Share, gpus_per_replica
from omni_batch.cluster.fleet import Launcher
from omni_batch.cluster.replica import BEAT_S, Beat, ReplicaLost, ReplicaProcess, Start
from omni_batch.config import Job
from omni_batch.errors import JobError, RunError
from omni_batch.runner.open_units import Unit

Resources = dict[str, float]

# Asked for where no node is up yet to show how many it has.
CORES_PER_GPU = 4


@contextmanager
def ray_launchers(job: Job, most: int) -> Iterator[list[Launcher]]:
    with ExitStack() as stack:
        if not ray.is_initialized():  # or the caller's own connection is used, and left open
            stack.callback(ray.shutdown)
            _connect(job.cluster.address)
        count, bundle = size_replicas(job, [node["Resources"] for node in ray.nodes() if node["Alive"]])
        launchers: list[Launcher] = []
        for index in range(min(count, most)):
            # Ray places a group anew when its node dies, and the autoscaler adds nodes for waiting ones.
            group = placement_group([bundle], strategy="STRICT_PACK")
            stack.callback(remove_placement_group, group)
            launchers.append(partial(_RayReplica, index, bundle, group))
        print(f"Ray replicas: {len(launchers)}, each with {bundle}", file=sys.stderr)
        yield launchers


def size_replicas(job: Job, nodes: list[Resources]) -> tuple[int, Resources]:
    """How many replicas to run, and what each asks for."""
    cluster, gpus = job.cluster, gpus_per_replica(job)
    cores = cluster.cpus_per_replica
    nodes = [node for node in nodes if node.get("GPU", 0) >= gpus and node.get("CPU", 0) >= (cores or 1)]
    if not nodes and not cluster.replicas:
        raise JobError(
            f"cluster: no Ray node has the {gpus} GPUs and {cores or 1} CPUs of one replica. "
            "If the cluster adds nodes on demand, set cluster.replicas."
        )
    if not cores and nodes:
        on_each = -(-(cluster.replicas or 1) // len(nodes))
        cores = max(min(int(node["CPU"] // (node["GPU"] // gpus if gpus else on_each)) for node in nodes), 1)
    bundle: Resources = {"CPU": cores or CORES_PER_GPU * max(gpus, 1), **({"GPU": gpus} if gpus else {})}
    return cluster.replicas or sum(_fitting(bundle, node) for node in nodes), bundle


def _fitting(bundle: Resources, node: Resources) -> int:
    return int(min(node[name] // amount for name, amount in bundle.items()))


def _connect(address: str | None) -> None:
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    ours = signal.getsignal(signal.SIGTERM)
    try:
        ray.init(address, include_dashboard=False, logging_level="warning")
    except (ConnectionError, ValueError) as error:
        raise RunError(f"cluster.address: cannot connect to Ray: {error}") from None
    finally:
        if threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, ours)  # Ray's own handler exits at once


class _Actor(ReplicaProcess):
    """A process of its own lets the replica take signals and commit, exactly as a local one does."""

    def __init__(self, start: Start, index: int, bundle: Resources) -> None:
        here = ray.get_runtime_context().get_node_id()
        node = next(node["Resources"] for node in ray.nodes() if node["NodeID"] == here)
        super().__init__(start, Share(index, cores=int(bundle["CPU"]), sharers=_fitting(bundle, node)))

    def beats_or_cause(self) -> list[Beat] | str:
        try:
            return self.beats(BEAT_S)
        except ReplicaLost as lost:
            return str(lost)


_RemoteActor = ray.remote(max_concurrency=2)(_Actor)


class _RayReplica:
    def __init__(self, index: int, bundle: Resources, group: Any, start: Start) -> None:
        self._actor = _RemoteActor.options(
            num_cpus=bundle["CPU"],
            num_gpus=bundle.get("GPU", 0),
            scheduling_strategy=PlacementGroupSchedulingStrategy(group),
        ).remote(start, index, bundle)
        self._listen()

    def send(self, unit: Unit | None) -> None:
        self._actor.send.remote(unit)

    def beats(self) -> list[Beat]:
        if not self._answer.done():
            return []
        try:
            answer: list[Beat] | str = self._answer.result()
        except RayError as error:
            raise ReplicaLost(f"was lost: {str(error).strip().splitlines()[-1].rstrip('.')}") from None
        if isinstance(answer, str):
            raise ReplicaLost(answer)
        self._listen()
        return answer

    def stop(self) -> None:
        self._actor.stop.remote()

    def kill(self) -> None:
        ray.kill(self._actor)

    def _listen(self) -> None:
        self._answer = self._actor.beats_or_cause.remote().future()

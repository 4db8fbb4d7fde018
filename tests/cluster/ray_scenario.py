"""Two Ray nodes, of which one is killed or frozen in mid-job. test_ray.py runs this off the network."""

import fcntl
import os
import socket
import struct
import sys
from contextlib import suppress
from pathlib import Path

import psutil
from ray.cluster_utils import Cluster

from tests.cluster.jobs import (
    ROWS,
    assert_each_row_once,
    at_work,
    ended,
    is_gone,
    kill,
    started,
    summary,
    wait_for,
)

SIOCSIFFLAGS, IFF_UP = 0x8914, 1


def bring_up_loopback():
    assert [name for _, name in socket.if_nameindex()] == ["lo"], "run this under `unshare -n`"
    with socket.socket() as any_socket:
        fcntl.ioctl(any_socket, SIOCSIFFLAGS, struct.pack("16sH14x", b"lo", IFF_UP))


def processes_of(node):
    roots = [psutil.Process(info.process.pid) for infos in node.all_processes.values() for info in infos]
    return [process for root in roots for process in (root, *root.children(recursive=True))]


def caught_at_work(node, output, driver):
    """The node's processes and its replica's lease, once that has committed some of its unit."""

    def find():
        processes = {process.pid: process for process in processes_of(node)} if at_work(output) else {}
        return next(((processes, held) for held in at_work(output) if held.pid in processes), None)

    return wait_for(find, driver)


def lose_a_node(cluster, job, output, freeze):
    node = cluster.add_node(num_cpus=1, object_store_memory=80 << 20)
    arguments = ["cluster=ray", f"cluster.address={cluster.address}", f"output.path={output}"]
    with started(job, *arguments, f"cluster.silence_timeout_s={10 if freeze else 60}") as driver:
        processes, held = caught_at_work(node, output, driver)
        try:
            if freeze:
                for process in processes.values():
                    process.suspend()
            else:
                kill(processes.values())
            status, text = ended(driver)
            # Three, if Ray has not yet noticed that the node of the scenario before is dead.
            assert status == 0 and ("Ray replicas: 2" in text or "Ray replicas: 3" in text), text
            before = {part: part.read_bytes() for part in (output / "data").iterdir()}
            if freeze:  # the replica and its engine wake alone, so that Ray cannot end them first
                replica = processes[held.pid]
                for process in (replica, *replica.children(recursive=True)):
                    process.resume()
                log = next(output.glob(f".omni_batch/logs/*-{held.pid}.log"))
                wait_for(lambda: "no longer its own" in log.read_text() or is_gone(replica))
            assert before == {part: part.read_bytes() for part in (output / "data").iterdir()}
        finally:
            kill(processes.values())
            with suppress(Exception):
                cluster.remove_node(node)
    assert_each_row_once(output)
    assert summary(output)["restarts"] >= 1
    assert summary(output)["rows_computed"] < ROWS + len(held.rows), "committed rows were computed again"


if __name__ == "__main__":
    bring_up_loopback()
    os.environ.update(RAY_USAGE_STATS_ENABLED="0", HF_HUB_OFFLINE="1")
    job = Path(sys.argv[1])
    head = {"num_cpus": 1, "include_dashboard": False, "object_store_memory": 80 << 20}
    cluster = Cluster(initialize_head=True, head_node_args=head)
    try:
        lose_a_node(cluster, job, job.with_name("killed"), freeze=False)
        lose_a_node(cluster, job, job.with_name("frozen"), freeze=True)
    finally:
        cluster.shutdown()

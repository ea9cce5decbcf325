"""The first process of a node of tests/support/ray_cluster.py. When its standard input closes, it kills the others."""

import ctypes
import os
import sys
from contextlib import suppress

import psutil
from ray._private.node import Node
from ray._private.parameter import RayParams
from ray._private.services import wait_for_node

from tests.support.warm import fork_servers

_PR_SET_CHILD_SUBREAPER = 36


def start_ray(address, cpus, gpus):
    """`ray start` would do the same, but joins a cluster only with its probe of an outside address switched on."""
    head = os.environ["RAY_ADDRESS"] or None
    settings = RayParams(
        node_ip_address=address,
        num_cpus=int(cpus),
        num_gpus=int(gpus),
        object_store_memory=80 << 20,
        include_log_monitor=False,
        no_monitor=True,
        include_dashboard=False,
        temp_dir=f"{os.environ['HOME']}/ray",
        gcs_address=head,
        gcs_server_port=0,
    )
    node = Node(settings, head=not head, shutdown_at_exit=False, spawn_reaper=False)
    wait_for_node(node.gcs_address, node.plasma_store_socket_name)
    return node


def kill_descendants():
    while descendants := psutil.Process().children(recursive=True):
        for process in descendants:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        psutil.wait_procs(descendants, timeout=1)


def main():
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1)  # orphans stay its descendants
    with fork_servers({"pitstop": sys.executable}):
        try:
            node = start_ray(*sys.argv[1:])
            print(node.gcs_address, flush=True)
            sys.stdin.read()
        finally:
            kill_descendants()
    os._exit(0)  # Ray would wait for the head


if __name__ == "__main__":
    main()

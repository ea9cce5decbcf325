"""The first process of one node of tests/support/ray_cluster.py. It runs Ray until its standard input closes."""

import json
import os
import signal
import sys

from ray._private.node import Node
from ray._private.parameter import RayParams
from ray._private.services import wait_for_node

from tests.support.warm import fork_servers


def main(address, cpus, gpus):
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
    with fork_servers({"pitstop": sys.executable}):
        # `ray start` would do the same, but joins a cluster only with its probe of an outside address switched on.
        node = Node(settings, head=not head, shutdown_at_exit=False, spawn_reaper=False)
        wait_for_node(node.gcs_address, node.plasma_store_socket_name)
        signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # orphans come here
        print(json.dumps(os.environ | {"RAY_ADDRESS": node.gcs_address}), flush=True)
        sys.stdin.read()


if __name__ == "__main__":
    main(*sys.argv[1:])

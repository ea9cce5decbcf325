"""Joins a Ray cluster, and says what is free on it. It never starts one."""

import logging
import os
import signal
import socket
from collections.abc import Sequence
from typing import Any
from urllib.parse import urlsplit

import psutil
import ray
from ray._private.services import canonicalize_bootstrap_address
from ray._private.state import available_resources_per_node
from ray.exceptions import RayError

from pitstop.errors import InputError
from pitstop.launch.gpus import Memory, gpu_memory
from pitstop.protocols import Claim, Node

_MEASURE_S = 120
_ADVICE = "run Pitstop on a node of the cluster, with RAY_ADDRESS as its head's host:port, or use `ray job submit`"


def free_nodes() -> list[Node]:
    """Returns the live nodes with what is free on them. This process's own node comes first."""
    _join()
    free, nodes = available_resources_per_node(), []
    for node in ray.nodes():
        if node["Alive"]:
            cpus, gpus = (int(free.get(node["NodeID"], {}).get(kind, 0)) for kind in ("CPU", "GPU"))
            nodes.append(Node(node["NodeManagerAddress"], cpus, gpus, int(node["Resources"].get("GPU", 0)) - gpus))
    here = ray.util.get_node_ip_address()
    return sorted(nodes, key=lambda node: (node.address != here, -node.gpus, -node.cpus, node.address))


def claimed_gpu_memory(claims: Sequence[Claim]) -> list[Memory]:
    """Returns the memory of one free GPU of each claimed node, or nothing if a node cannot say in time."""
    measure: Any = ray.remote(gpu_memory)
    asked = [
        measure.options(num_cpus=0, num_gpus=1, max_retries=0, resources={f"node:{claim.node}": 0.001}).remote([0])
        for claim in claims
        if claim.gpus
    ]
    try:
        return [memory for found in ray.get(asked, timeout=_MEASURE_S) for memory in found]
    except RayError:  # reserving the nodes will say what is wrong with them
        for task in asked:
            ray.cancel(task, force=True)
        return []


def _join() -> None:
    if ray.is_initialized():
        return
    given = os.environ.get("RAY_ADDRESS", "")
    if "://" in given:
        raise InputError(f"RAY_ADDRESS is {given}, which is for clients outside the cluster; {_ADVICE}")
    on_sigterm, sockets = signal.getsignal(signal.SIGTERM), _unix_sockets()
    try:
        address = canonicalize_bootstrap_address("auto")
        head = urlsplit(f"//{address}")
        socket.create_connection((head.hostname, head.port or 0), timeout=10).close()  # Ray would try for minutes
        ray.init(address, log_to_driver=False, logging_level=logging.ERROR)
    except (OSError, ValueError, RuntimeError) as error:
        where = f" at {given}" if given else ""
        raise InputError(f"cannot join a Ray cluster{where}: {error}\n{_ADVICE}") from None
    finally:
        signal.signal(signal.SIGTERM, on_sigterm)
    _close_in_forks(_unix_sockets() - sockets)


def _unix_sockets() -> set[int]:
    return {connection.fd for connection in psutil.Process().net_connections("unix")}


def _close_in_forks(descriptors: set[int]) -> None:
    """Has forked processes close Ray's sockets. A reward's pool would otherwise keep the job alive after our death."""

    def close() -> None:
        with open(os.devnull) as nothing:  # noqa: PTH123
            while descriptors:
                os.dup2(nothing.fileno(), descriptors.pop(), inheritable=False)

    os.register_at_fork(after_in_child=close)

"""Makes one replica of vLLM's data-parallel engine cores, each of which has its own scheduler and workers."""

import os
import socket
from typing import Any

import torch.distributed as dist

CORES_VARIABLE = "PITSTOP_VLLM_CORES"  # the replica's dp, which a dense model's cores are not told


def core_count() -> int:
    return int(os.environ.get(CORES_VARIABLE, "1"))


def replica_group(parallel: Any) -> dist.ProcessGroup:
    """Returns a group of the workers of all cores, which takes CPU tensors. It is a collective of those workers."""
    from vllm.distributed import get_tp_group, get_world_group, utils

    own = get_tp_group().cpu_group
    if core_count() == 1:
        return own
    if parallel.data_parallel_size > 1:
        return get_world_group().cpu_group
    # The cores of a dense model know nothing of each other, but have the store in which those of an MoE meet.
    store = dist.PrefixStore("pitstop", dist.TCPStore(parallel.data_parallel_master_ip, parallel._coord_store_port))
    rank = parallel.data_parallel_index * own.size() + own.rank()
    return utils.init_gloo_process_group(store, rank, core_count() * own.size(), dist.default_pg_timeout)


def bind_stores_to_their_host() -> None:
    """Keeps the stores in which cores and workers meet from listening on every interface."""
    from vllm.distributed import utils

    def store(host_name: str, port: int, **options: Any) -> dist.TCPStore:
        if options.get("is_master") and options.get("master_listen_fd") is None:
            listener = socket.create_server((host_name, port))
            port = listener.getsockname()[1]
            options["master_listen_fd"] = listener.detach()
        return dist.TCPStore(host_name, port, **options)

    utils.TCPStore = store


async def on_cores(engine: Any, method: str, *arguments: Any) -> list[Any]:
    """Calls every core from the API server. vLLM's own calls return only the first one's answer."""
    return await engine.engine_core.call_utility_all_async(method, *arguments)


async def on_workers(engine: Any, method: str, *arguments: Any) -> list[Any]:
    """Calls every worker from the API server, and returns their answers in the order of the replica's ranks.

    The call must not be a collective: one core may be in a forward pass that waits for another.
    """
    return [each for answers in await on_cores(engine, "collective_rpc", method, None, arguments) for each in answers]

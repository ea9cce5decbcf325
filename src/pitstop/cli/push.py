"""`pitstop push` refits running servers, of any engines, from a checkpoint."""

import asyncio
import signal
import sys
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

import torch

from pitstop import rpc
from pitstop.api.connect import Servers
from pitstop.concurrency import together
from pitstop.errors import InputError, ServersError, WorkerError
from pitstop.fleet.discovery import distinct, replica_at
from pitstop.fleet.replica import Replica
from pitstop.launch.addresses import host_for
from pitstop.launch.auth import user_token
from pitstop.models.huggingface import download_model
from pitstop.models.tensors import read_checkpoint, spare_tensors
from pitstop.refit import Publisher, RefitError, transports
from pitstop.refit.layout.blocks import is_projection
from pitstop.refit.layout.shards import dtype_named
from pitstop.refit.net.hosts import is_loopback


def push(checkpoint: str, urls: Sequence[str], transport: str, timeout_s: float) -> None:
    """Refits each server from `checkpoint`, an absolute path or a hub name. One that refuses holds back no other."""
    urls = distinct(urls)
    host = host_for(urls, "--to")
    token, failed = user_token(create=False), 0
    usual = signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that it unwinds as after Ctrl-C
    try:
        transport = transports.choose(transport, on_gpu=False, one_host=is_loopback(host))
        tensors, folder = read_checkpoint(checkpoint), download_model(checkpoint)
        spare, replicas = spare_tensors(Path(folder), tensors), asyncio.run(_found(urls, token, timeout_s))
        version = time.time_ns() // 10**6  # no record of earlier pushes is needed to exceed them
        for quantization, dtype in dict.fromkeys(map(_form, replicas)):
            alike = [replica.url for replica in replicas if _form(replica) == (quantization, dtype)]
            weights = _with_projections_in(dtype_named(dtype), tensors) if dtype else tensors
            with (
                Publisher(weights, transport, quantization=quantization, host=host, spare=spare) as publisher,
                Servers(alike, publisher, token, folder, "recompute", timeout_s) as servers,
            ):
                failed += _refit(servers, publisher.publish(version))
    except RefitError as error:
        raise InputError(str(error)) from None
    finally:
        signal.signal(signal.SIGTERM, usual)
    if failed:
        raise WorkerError(f"{failed} of {len(urls)} servers did not take the checkpoint")


def _form(replica: Replica) -> tuple[str | None, str | None]:
    """Returns how a server's weights are quantised, and from which dtype. Any other server casts them itself."""
    return replica.info.quantization, replica.info.quantization and replica.info.dtype


def _with_projections_in(dtype: torch.dtype, tensors: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """Rounds the weights that will be quantised, as a server does when it loads them."""
    return {
        name: tensor.to(dtype) if tensor.itemsize > 1 and is_projection(name, tensor.shape) else tensor
        for name, tensor in tensors.items()
    }


async def _found(urls: Sequence[str], token: str, timeout_s: float) -> list[Replica]:
    """Raises unless every URL is a server's, so that a mistyped one changes none."""
    async with rpc.session() as session:
        return await together(replica_at(session, url, token, timeout_s) for url in urls)


def _refit(servers: Servers, version: int) -> int:
    """Prints a line for each server, and returns how many failed."""
    try:
        refitted, failures = servers.refit(version).servers, {}
    except ServersError as error:
        refitted, failures = error.refitted, error.failures
    for failure in failures.values():
        print(failure, file=sys.stderr, flush=True)
    for refit in refitted.values():
        print(
            f"{refit.name}: version {version}, {refit.bytes:,} bytes over {refit.transport}, "
            f"stalled {refit.stall_s * 1e3:,.0f} ms to write and {refit.attach_s * 1e3:,.0f} ms to attach",
            flush=True,
        )
    return len(failures)

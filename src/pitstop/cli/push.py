"""`pitstop push` refits running servers, of any engines, from a checkpoint."""

import asyncio
import signal
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from pitstop import rpc
from pitstop.concurrency import together
from pitstop.errors import InputError, WorkerError
from pitstop.fleet.discovery import distinct, replica_at
from pitstop.fleet.replica import Replica
from pitstop.launch.addresses import host_for
from pitstop.launch.auth import user_token
from pitstop.models.huggingface import download_model
from pitstop.models.same_model import check_same_model
from pitstop.models.tensors import check_range, peaks_of, read_checkpoint, spare_tensors
from pitstop.refit import Publisher, RefitError, transports
from pitstop.refit.net.hosts import is_loopback

Check = Callable[[Replica], None]  # raises if the checkpoint is not for that server


def push(checkpoint: str, urls: Sequence[str], transport: str, timeout_s: float) -> None:
    """Refits each server from `checkpoint`, an absolute path or a hub name. One that refuses holds back no other."""
    urls = distinct(urls)
    host = host_for(urls, "--to")
    token = user_token(create=False)
    try:
        transport = transports.choose(transport, on_gpu=False, one_host=is_loopback(host))
        tensors = read_checkpoint(checkpoint)
        folder, peaks = download_model(checkpoint), peaks_of(tensors)
        spare = spare_tensors(Path(folder), tensors)

        def check(replica: Replica) -> None:
            check_same_model(replica.info, folder, "it")
            check_range(peaks, replica.info.dtype)

        with Publisher(tensors, transport, host=host, spare=spare) as publisher:
            asyncio.run(_push(publisher, check, urls, token, timeout_s))
    except RefitError as error:
        raise InputError(str(error)) from None
    except asyncio.CancelledError:
        raise KeyboardInterrupt from None


async def _push(publisher: Publisher, check: Check, urls: Sequence[str], token: str, timeout_s: float) -> None:
    if task := asyncio.current_task():  # so that it unwinds as after Ctrl-C
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, task.cancel)
    async with rpc.session() as session:
        replicas = await together(replica_at(session, url, token, timeout_s) for url in urls)
        version = publisher.publish(time.time_ns() // 10**6)  # no record of earlier pushes is needed to exceed them
        taken = await together(_refit(replica, check, publisher.address, version) for replica in replicas)
    if not all(taken):
        raise WorkerError(f"{taken.count(False)} of {len(taken)} servers did not take the checkpoint")


async def _refit(replica: Replica, check: Check, address: str, version: int) -> bool:
    try:
        check(replica)
        began = time.perf_counter()
        await replica.attach(address)
        attach_s = time.perf_counter() - began
        refit = await replica.refit(version)
    except (InputError, WorkerError, RefitError) as error:
        print(f"{replica.name}: failed: {error}", file=sys.stderr, flush=True)
        return False
    print(
        f"{replica.name}: version {version}, {refit.bytes:,} bytes over {refit.transport}, "
        f"stalled {refit.stall_s * 1e3:,.0f} ms to write and {attach_s * 1e3:,.0f} ms to attach",
        flush=True,
    )
    return True

"""The trainer's side of a refit."""

import logging
import secrets
import socket
from contextlib import ExitStack
from typing import Self

import torch
import torch.distributed as dist

from pitstop.refit import transports, wire
from pitstop.refit.boxes import Box, Held
from pitstop.refit.errors import RefitError, listing
from pitstop.refit.hosts import LOOPBACK, host_id, is_loopback
from pitstop.refit.service import Service
from pitstop.refit.shards import dtype_name
from pitstop.refit.snapshots import Snapshots
from pitstop.refit.weights import Inspector, Inventory, Weights

log = logging.getLogger("pitstop.refit")


class Publisher:
    """Offers a model's weights to any number of receivers.

    If torch.distributed is initialised, every rank of `group` must create one. Each publishes only what it holds.

    Args:
        model: A module, or a mapping from names to tensors. DTensors count as their local shards.
        transport: `shm`, `cuda_ipc`, `nixl`, or `auto`. The `transport` attribute says which is in use.
        dtype: What floating-point tensors are cast to, except a module's buffers. By default nothing is cast.
        bucket_mb: The size in MiB of the units that are fetched and verified.
        delta: `auto` or `off`. Both send dense weights.
        host: This machine's address, for receivers on other hosts.
        group: The ranks that publish together; by default, all.
    """

    def __init__(
        self,
        model: Weights,
        transport: str = "auto",
        *,
        dtype: torch.dtype | None = None,
        bucket_mb: float = 256,
        delta: str = "auto",
        host: str = LOOPBACK,
        group: "dist.ProcessGroup | None" = None,
    ) -> None:
        if not 0 < bucket_mb < float("inf"):
            raise RefitError(f"bucket_mb must be a positive number, not {bucket_mb}")
        if delta not in ("auto", "off"):
            raise RefitError(f"delta must be 'auto' or 'off', not {delta!r}: weights are always sent dense")
        self._inspector = Inspector(model)
        self._dtype = dtype
        inventory = self._inspector.inventory()
        if not inventory.shapes:
            raise RefitError("the model has no tensors to publish")
        self._held, self._aliases = self._describe(inventory), inventory.aliases
        device = next((shard.data.device for shard in inventory.shards if shard.data.is_cuda), torch.device("cpu"))
        self.version = 0
        self._published = False

        with ExitStack() as stack:
            try:
                listener = stack.enter_context(socket.create_server((host, 0), backlog=1024))
            except OSError as error:
                raise RefitError(f"cannot listen on {host}: {error}") from error
            mine = (host, listener.getsockname()[1]), secrets.token_hex(16), host_id(), device.type == "cuda"
            endpoints, tokens, hosts, on_gpu = zip(*_gather(mine, group), strict=True)
            if len(set(hosts)) > 1 and any(is_loopback(name) for name, _ in endpoints):
                raise RefitError("the ranks are on several hosts; give each its own address with host=")

            self.transport = transports.choose(transport, on_gpu=any(on_gpu), one_host=is_loopback(host))
            if transport == "auto":
                log.info("transport 'auto' chose %s", self.transport)
            self._snapshots = Snapshots(
                transports.load(self.transport, host), self._held, device, int(bucket_mb * 2**20)
            )
            service = Service(
                listener, tokens[0], wire.Offer(self.transport, self._held, self._aliases), self._snapshots
            )
            stack.callback(service.close)
            stack.callback(self._snapshots.close)  # first, to wake the connections that wait for a version
            self.address = wire.Address(tokens[0], endpoints).encode()
            self._resources = stack.pop_all()

    def publish(self, version: int | None = None) -> int:
        """Takes a snapshot and returns its version, by default the last one plus 1. It waits for no receiver,
        and the model may change as soon as it returns."""
        if version is None:
            version = self.version + 1
        if version < self.version + self._published:
            raise RefitError(f"versions must rise from 0: {version} cannot follow {self.version}")
        inventory = self._inspector.inventory()
        held = self._describe(inventory)
        if held != self._held or inventory.aliases != self._aliases:
            changed = {entry.name for entry in set(held) ^ set(self._held)}
            changed |= {name for name, _ in inventory.aliases.items() ^ self._aliases.items()}
            if changed:
                raise RefitError(f"the name, shape, dtype or tying of {listing(sorted(changed))} has changed")
        self._snapshots.write(version, inventory.shards)
        self.version, self._published = version, True
        return version

    def close(self) -> None:
        self._resources.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _describe(self, inventory: Inventory) -> list[Held]:
        held = []
        for name, box, data in inventory.shards:
            cast = self._dtype if data.is_floating_point() and name not in inventory.buffers else None
            dtype = cast or data.dtype
            held.append(Held(name, box, inventory.shapes[name], dtype_name(dtype), dtype.itemsize))
        empty = [(name, shape) for name, shape in inventory.shapes.items() if 0 in shape]
        return held + [Held(name, Box.whole(shape), shape, "float32", 4) for name, shape in empty]


def _gather(mine: tuple, group: "dist.ProcessGroup | None") -> list[tuple]:
    if not (dist.is_available() and dist.is_initialized()) or dist.get_world_size(group) == 1:
        return [mine]
    everyone = [mine] * dist.get_world_size(group)
    dist.all_gather_object(everyone, mine, group)
    return everyone

"""The trainer's side of a refit."""

import logging
import os
import secrets
import socket
from contextlib import ExitStack
from typing import Self

import torch
import torch.distributed as dist

from pitstop.refit import memory, transports, wire
from pitstop.refit.boxes import Box, Held
from pitstop.refit.buckets import ALIGNMENT, aligned
from pitstop.refit.errors import RefitError, listing
from pitstop.refit.hosts import LOOPBACK, host_id, is_loopback
from pitstop.refit.service import Service
from pitstop.refit.shards import dtype_name
from pitstop.refit.shelf import Shelf
from pitstop.refit.weights import Inspector, Inventory, Weights

log = logging.getLogger("pitstop.refit")


class Publisher:
    """Offers a model's weights to any number of receivers.

    If torch.distributed is initialised, every rank of `group` must create one. Each publishes only what it holds.

    Args:
        model: A module, or a mapping from names to tensors. DTensors count as their local shards.
        transport: `shm`, `cuda_ipc`, `nixl`, `collective`, `disk`, `module:Class` or `auto`.
        mode: `staged` takes snapshots. `streamed` takes none, and the model must not change until the receivers
            have committed. `auto` streams where there is no room. Attributes of these two names say what is in use.
        dtype: What floating-point tensors are cast to, except a module's buffers. By default nothing is cast.
        bucket_mb: The size in MiB of the units that are fetched and verified.
        delta: `auto` or `off`. Both send dense weights.
        host: This machine's address, for receivers on other hosts.
        folder: Where `disk` stores versions; by default, a temporary folder.
        keep: How many versions `disk` keeps, besides those in use.
        group: The ranks that publish together; by default, all.
    """

    def __init__(
        self,
        model: Weights,
        transport: str = "auto",
        *,
        mode: str = "staged",
        dtype: torch.dtype | None = None,
        bucket_mb: float = 256,
        delta: str = "auto",
        host: str = LOOPBACK,
        folder: str | os.PathLike[str] | None = None,
        keep: int = 2,
        group: "dist.ProcessGroup | None" = None,
    ) -> None:
        _check_options(mode, bucket_mb, delta, keep)
        self._inspector, self._dtype = Inspector(model), dtype
        inventory = self._inspector.inventory()
        if not inventory.shapes:
            raise RefitError("the model has no tensors to publish")
        self._held, self._aliases = self._describe(inventory), inventory.aliases
        device = next((shard.data.device for shard in inventory.shards if shard.data.is_cuda), torch.device("cpu"))
        self.version, self._published = 0, False

        with ExitStack() as stack:
            try:
                listener = stack.enter_context(socket.create_server((host, 0), backlog=1024))
            except OSError as error:
                raise RefitError(f"cannot listen on {host}: {error}") from error
            rank, address, on_gpu = _meet((host, listener.getsockname()[1]), device.type == "cuda", group)
            self.address = address.encode()
            self.transport = transports.choose(transport, on_gpu=on_gpu, one_host=is_loopback(host), mode=mode)
            settings = transports.Settings(host, os.fspath(folder) if folder else None, keep)
            mover = transports.find(self.transport)(settings)
            stack.callback(mover.close)

            nbytes = sum(aligned(entry.box.numel * entry.itemsize) for entry in self._held)
            may_stream = mode != "staged" and mover.streams
            streams = may_stream and (mode == "streamed" or not _has_room(nbytes, inventory, device, mover))
            self.mode = "streamed" if streams else "staged"
            if "auto" in (transport, mode):
                log.info("chose transport %s and mode %s", self.transport, self.mode)

            bucket_bytes = max(ALIGNMENT, min(int(bucket_mb * 2**20), nbytes))
            ranks = len(address.endpoints)
            offer = wire.Offer(rank, ranks, self.transport, may_stream, bucket_bytes, self._held, self._aliases)
            self._shelf = Shelf(mover, offer, device, lambda: self._inspector.inventory().shards)
            stack.callback(Service(listener, address.token, offer, self._shelf).close)
            stack.callback(self._shelf.close)  # first, to wake the connections that wait for a version
            self._resources = stack.pop_all()

    def publish(self, version: int | None = None) -> int:
        """Takes a snapshot and returns its version, by default the last one plus 1. It waits for no receiver,
        and unless the mode is `streamed` the model may change as soon as it returns."""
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
        self._shelf.put(version, inventory.shards if self.mode == "staged" else None)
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


def _check_options(mode: str, bucket_mb: float, delta: str, keep: int) -> None:
    if mode not in ("auto", "staged", "streamed"):
        raise RefitError(f"mode must be 'auto', 'staged' or 'streamed', not {mode!r}")
    if not 0 < bucket_mb < float("inf"):
        raise RefitError(f"bucket_mb must be a positive number, not {bucket_mb}")
    if delta not in ("auto", "off"):
        raise RefitError(f"delta must be 'auto' or 'off', not {delta!r}: weights are always sent dense")
    if keep < 1:
        raise RefitError(f"keep must be at least 1, not {keep}")


def _meet(endpoint: tuple[str, int], on_gpu: bool, group: "dist.ProcessGroup | None") -> tuple[int, wire.Address, bool]:
    """This rank, the address of all ranks, and whether any has weights on a GPU."""
    rank, everyone = 0, [(endpoint, secrets.token_hex(16), host_id(), on_gpu)]
    if dist.is_available() and dist.is_initialized() and dist.get_world_size(group) > 1:
        rank, everyone = dist.get_rank(group), everyone * dist.get_world_size(group)
        dist.all_gather_object(everyone, everyone[0], group)
    endpoints, tokens, hosts, gpus = zip(*everyone, strict=True)
    if len(set(hosts)) > 1 and any(is_loopback(host) for host, _ in endpoints):
        raise RefitError("the ranks are on several hosts; give each its own address with host=")
    return rank, wire.Address(tokens[0], endpoints), any(gpus)


def _has_room(nbytes: int, inventory: Inventory, device: torch.device, transport: transports.Transport) -> bool:
    """Whether a snapshot fits beside the gradients and two Adam moments, which a trainer allocates later."""
    home = torch.device("cpu") if transport.in_host_memory else device
    to_come = 3 * sum(shard.data.nbytes for shard in inventory.shards) if home == device else 0
    return memory.fits(nbytes + to_come, home)

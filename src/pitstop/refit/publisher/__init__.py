"""Holds the trainer's side of a refit. `Publisher` is its entry point."""

import logging
import os
import secrets
import threading
from collections.abc import Collection
from contextlib import ExitStack
from typing import Literal, Self

import torch
import torch.distributed as dist

from pitstop.refit import transports
from pitstop.refit.errors import RefitError
from pitstop.refit.layout.blocks import SCALE_SUFFIX
from pitstop.refit.layout.buckets import ALIGNMENT, aligned
from pitstop.refit.model.huggingface import transformers_config
from pitstop.refit.model.inventory import Weights, unwrapped
from pitstop.refit.net import messages
from pitstop.refit.net.channel import Address
from pitstop.refit.net.hosts import LOOPBACK, host_id, is_loopback
from pitstop.refit.net.server import MessageServer, listen
from pitstop.refit.ops import memory
from pitstop.refit.publisher.quantised import QuantisedModel
from pitstop.refit.publisher.server import PublisherServer
from pitstop.refit.publisher.source import PublishedModel
from pitstop.refit.publisher.store import SnapshotStore

log = logging.getLogger("pitstop.refit")


class Publisher:
    """Offers a model's weights to any number of receivers.

    If torch.distributed is initialised, every rank of `group` must create one. Each publishes only what it holds.
    The attributes `transport` and `mode` say what `auto` has chosen.

    Args:
        model: A module, or a mapping from names to tensors. DTensors count as their local shards.
        transport: `shm`, `cuda_ipc`, `nixl`, `collective`, `disk`, `module:Class` or `auto`.
        mode: `staged` takes snapshots. `streamed` takes none, and the model must not change until the receivers
            have committed. `auto` streams where there is no room.
        dtype: What floating-point tensors are cast to, except a module's buffers. By default nothing is cast.
        quantization: `fp8` publishes the decoder's projections in FP8, with a scale for each block of 128 x 128. All
            ranks must then call `publish` together.
        bucket_mb: The largest size, in MiB, of the units that are fetched and verified.
        delta: `on` sends only what has changed, at the cost of a second snapshot. `auto` does where that saves time.
        relay: Whether receivers that copy pass on what they have to each other.
        stage_on_host: Whether receivers that copy keep a version in pinned host memory even if their GPU has room.
        nixl_plugin: The plugin through which `nixl` moves bytes, such as `LIBFABRIC` for AWS's EFA.
        host: This machine's address, for receivers on other hosts.
        folder: Where `disk` stores versions; by default, a temporary folder.
        keep: How many versions `disk` keeps, besides those in use.
        group: The ranks that publish together; by default, all.
        spare: The names of tensors that an engine need not take. A transformers model's vision tower always is.
    """

    def __init__(
        self,
        model: Weights,
        transport: str = "auto",
        *,
        mode: str = "staged",
        dtype: torch.dtype | None = None,
        quantization: str | None = None,
        bucket_mb: float = 256,
        delta: Literal["auto", "on", "off"] = "auto",
        relay: bool = True,
        stage_on_host: bool | None = False,
        nixl_plugin: str = "UCX",
        host: str = LOOPBACK,
        folder: str | os.PathLike[str] | None = None,
        keep: int = 2,
        group: "dist.ProcessGroup | None" = None,
        spare: Collection[str] = (),
    ) -> None:
        check_options(mode, bucket_mb, delta, keep)
        if quantization not in (None, "fp8"):
            raise RefitError(f"quantization must be 'fp8' or None, not {quantization!r}")
        plain = PublishedModel(model, dtype)
        self._source = source = QuantisedModel(plain, group) if quantization else plain
        spare = {name + suffix for name in (*spare, *plain.spare) for suffix in ("", SCALE_SUFFIX)}
        on_gpu = source.device.type == "cuda"
        self.version, self.has_published = 0, False
        self.names = list(dict.fromkeys(entry.name for entry in source.held))
        self.config = transformers_config(unwrapped(model))
        self._publishing = threading.Lock()  # a receiver can have a version before `publish` has counted it

        with ExitStack() as stack:
            listener = stack.enter_context(listen(host))
            rank, address, on_gpu = _gather_addresses((host, listener.getsockname()[1]), on_gpu, group)
            self.rank, self.address = rank, address.encode()
            self.transport = transports.choose(transport, on_gpu=on_gpu, one_host=is_loopback(host), mode=mode)
            settings = transports.Settings(host, os.fspath(folder) if folder else None, keep, nixl_plugin)
            backend = transports.find(self.transport)(settings)
            stack.callback(backend.close)

            nbytes = sum(aligned(entry.box.numel * entry.itemsize) for entry in source.held)
            may_stream = mode != "staged" and backend.streams and delta != "on"
            streams = may_stream and (mode == "streamed" or not _has_room(nbytes, source, backend))
            self.mode = "streamed" if streams else "staged"
            if "auto" in (transport, mode):
                log.info("chose transport %s and mode %s", self.transport, self.mode)

            offer = messages.Offer(
                rank=rank,
                ranks=len(address.endpoints),
                transport=self.transport,
                may_stream=may_stream,
                delta="off" if delta == "auto" and not backend.crosses_hosts else delta,  # a mapping sends nothing
                relay=relay and backend.relays,
                stage_on_host=bool(stage_on_host),
                nixl_plugin=nixl_plugin,
                bucket_bytes=max(ALIGNMENT, min(int(bucket_mb * 2**20), nbytes)),
                held=source.held,
                aliases=source.aliases,
            )
            self._store = SnapshotStore(backend, offer, source.device, source.frozen, source.copies)
            self.server = PublisherServer(offer, self._store, spare)
            stack.callback(MessageServer(listener, address.token, self.server).close)
            self._resources = stack.pop_all()

    def publish(self, version: int | None = None) -> int:
        """Takes a snapshot and returns its version, by default the last one plus 1.

        It waits for no receiver. Unless the mode is `streamed`, the model may change as soon as it returns.
        """
        with self._publishing:
            if version is None:
                version = self.version + 1
            if version < self.version or (self.has_published and version == self.version):
                raise RefitError(f"versions must rise from 0: {version} cannot follow {self.version}")
            if self.mode == "streamed":
                self._source.freeze()
                self._store.put(version, None)
            else:
                with self._source.shards() as shards:
                    self._store.put(version, shards)
            self.version, self.has_published = version, True
        return version

    def close(self) -> None:
        self._resources.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def check_options(mode: str, bucket_mb: float, delta: str, keep: int) -> None:
    """Raises RefitError for options that no publisher accepts."""
    if mode not in ("auto", "staged", "streamed"):
        raise RefitError(f"mode must be 'auto', 'staged' or 'streamed', not {mode!r}")
    if not 0 < bucket_mb < float("inf"):
        raise RefitError(f"bucket_mb must be a positive number, not {bucket_mb}")
    if delta not in ("auto", "on", "off"):
        raise RefitError(f"delta must be 'auto', 'on' or 'off', not {delta!r}")
    if (delta, mode) == ("on", "streamed"):
        raise RefitError("deltas are made between snapshots, and the streamed mode takes none; use the staged mode")
    if keep < 1:
        raise RefitError(f"keep must be at least 1, not {keep}")


def _gather_addresses(
    endpoint: tuple[str, int], on_gpu: bool, group: "dist.ProcessGroup | None"
) -> tuple[int, Address, bool]:
    """Returns this rank, the address of all ranks, and whether any has weights on a GPU. It is a collective."""
    rank, everyone = 0, [(endpoint, secrets.token_hex(16), host_id(), on_gpu)]
    if dist.is_available() and dist.is_initialized() and dist.get_world_size(group) > 1:
        rank, everyone = dist.get_rank(group), everyone * dist.get_world_size(group)
        dist.all_gather_object(everyone, everyone[0], group)
    endpoints, tokens, hosts, gpus = zip(*everyone, strict=True)
    if len(set(hosts)) > 1 and any(is_loopback(host) for host, _ in endpoints):
        raise RefitError("the ranks are on several hosts; give each its own address with host=")
    return rank, Address(tokens[0], endpoints), any(gpus)


def _has_room(nbytes: int, source: PublishedModel | QuantisedModel, transport: transports.Transport) -> bool:
    """Says whether a snapshot fits beside the gradients and two Adam moments, which a trainer allocates later."""
    home = torch.device("cpu") if transport.in_host_memory else source.device
    to_come = 3 * source.nbytes if home == source.device else 0
    return memory.fits(nbytes + to_come, home)

"""Holds the engine's side of a refit. `Receiver` is its entry point."""

import time
from collections.abc import Iterator, Set
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Self

from torch import nn

from pitstop.refit import transports
from pitstop.refit.errors import RefitError, TornError, listing
from pitstop.refit.layout.blocks import stranded_scales
from pitstop.refit.layout.plan import plan
from pitstop.refit.model.inventory import Weights
from pitstop.refit.model.load_plan import Catalog, Destination, NamedDestination
from pitstop.refit.model.trace import Loader, TracedDestination
from pitstop.refit.net.channel import Address, Deadline
from pitstop.refit.receiver.connections import PublisherClient, describe
from pitstop.refit.receiver.readback import Readback
from pitstop.refit.receiver.recv_buffer import RecvBuffer
from pitstop.refit.receiver.relay import Relay
from pitstop.refit.receiver.staged import StagedRefit
from pitstop.refit.receiver.staging_buffer import StagingBuffer
from pitstop.refit.receiver.streamed import StreamedRefit
from pitstop.refit.receiver.target import Target
from pitstop.refit.transports.mapping import MappingReader


@dataclass(frozen=True)
class Report:
    """Says what one refit moved, by which transport and mode, and how long it took."""

    version: int
    bytes: int  # as sent, so a delta counts at its compressed size
    relayed: int  # how many of them came from other receivers
    transport: str
    mode: str
    stage_s: float
    commit_s: float = 0.0


class Receiver:
    """Brings a publisher's weights into a model, in place. Use it from one thread at a time.

    Creating it attaches: it fails, naming the tensors, unless the two sides fit each other.

    Args:
        model: A module, or a mapping from names to tensors.
        address: The publisher's `address`.
        timeout_s: The longest that attaching, staging or streaming may take, and the length of a lease.
        loader: For a module laid out unlike the checkpoint, its function that takes (name, tensor) pairs.
        partial: Allows published tensors that have no place here, as on one stage of a pipeline.
        derived: With a loader, the names of parameters that the model computes from others, which it need not fill.
    """

    def __init__(
        self,
        model: Weights,
        address: str,
        timeout_s: float = 120,
        *,
        loader: Loader | None = None,
        partial: bool = False,
        derived: Set[str] = frozenset(),
    ) -> None:
        if not 0 < timeout_s <= 1e6:
            raise RefitError(f"timeout_s must be a positive number of seconds up to 1e6, not {timeout_s}")
        destination, publisher = _destination(model, loader, derived), Address.decode(address)
        offers, host = describe(publisher, Deadline(timeout_s))
        catalog = Catalog.of(offers)
        self._target = Target(destination, catalog)
        self.unused, self.filled = self._target.load_plan.unused(catalog), self._target.load_plan.filled
        if refused := stranded_scales(self.unused) if partial else self.unused:
            raise RefitError(f"this model has no place for the publisher's {listing(refused)}")
        wanted = plan([offer.held for offer in offers], self._target.load_plan.needs(catalog))

        offer = offers[0]
        self.transport, self.device = offer.transport, self._target.device
        self._transport = transports.find(self.transport)(transports.Settings(host, nixl_plugin=offer.nixl_plugin))
        reader = self._transport.reader(self.device)
        self._client = PublisherClient(publisher, wanted, reader, timeout_s)
        # A relay is read while its engine generates.
        self._relay = Relay(host, publisher.token) if offer.relay and not reader.exclusive else None
        maps = isinstance(reader, MappingReader) and offer.delta == "off"  # a patch needs a copy to be applied to
        buffer = None if maps else StagingBuffer(self._client, self._transport, self._relay, offer, self.device)
        self._readback = Readback(self._target)
        self._staged_refit = StagedRefit(self._client, self._target, self._readback, buffer)
        windows = [offer.bucket_bytes for offer in offers]
        self._streamed_refit = StreamedRefit(
            self._client, self._target, self._readback, RecvBuffer(self._transport, self.device), windows
        )
        self._active: StagedRefit | StreamedRefit = self._staged_refit
        self._closed = False
        self._expected: int | None = None  # the version that was last staged
        self.staged: Report | None = None
        self.version: int | None = None  # None before the first commit, and after a torn one
        try:
            self._client.connect()
        except BaseException:
            self.close()
            raise

    def stage(self, version: int | None = None, *, engine_busy: bool = False) -> int:
        """Fetches and verifies the newest version, or waits for `version`, and returns it. Changes no weight.

        If the version is streamed, or `engine_busy` and the transport cannot run beside it, the commit fetches.
        """
        if self._closed:
            raise RefitError("the receiver is closed")
        began, deadline, self.staged = time.perf_counter(), Deadline(self._client.timeout_s), None
        self._expected = None
        self._staged_refit.forget_digests()
        self._readback.begin()
        self._target.expect_a_version()
        with self._reset_on_failure():
            grants = self._client.lease(version or 0, deadline)
            if version is not None and grants[0].version != version:
                raise RefitError(f"version {version} is gone: the publisher is at {grants[0].version}")
            views = [grant.snapshot for grant in grants if grant.snapshot]
            defer = engine_busy and self._client.reader.exclusive
            stages = len(views) == len(grants) and self._staged_refit.begin(views, deadline, defer)
            self._active = self._staged_refit if stages else self._streamed_refit
        seconds = time.perf_counter() - began
        self.staged = Report(grants[0].version, *self._active.traffic, self.transport, self._active.mode, seconds)
        self._expected = self.staged.version
        return self.staged.version

    def commit(self) -> Report:
        """Writes the staged version into the model. Nothing else may use the model meanwhile."""
        return self.write(self.check())

    def check(self) -> Report:
        """Does the first half of `commit`: all that can fail before a weight changes."""
        if (staged := self.staged) is None:
            raise RefitError("nothing is staged; call stage() before each commit()")
        with self._reset_on_failure():
            self._target.track_changes()
            self._active.check()
        return staged

    def write(self, staged: Report) -> Report:
        """Does the second half of `commit`. Ranks that must all pass `check` before any writes call the two apart."""
        began, self.staged, self.version = time.perf_counter(), None, None
        with self._reset_on_failure():
            try:
                self._active.write()
            except Exception as error:
                raise TornError(f"version {staged.version} was only partly written: {error}") from error
        self._client.release()
        self.version = staged.version
        return replace(staged, commit_s=time.perf_counter() - began)

    def verify(self) -> None:
        """Reads the model's weights back, and raises TornError unless they are the version that was last staged.

        Call it after `commit`. It changes no weight, so the model may be in use meanwhile.
        """
        if self._expected is None or self._closed:
            raise RefitError("there is nothing to verify; call stage() and commit() first")
        self._staged_refit.note_digests()
        if wrong := self._readback.differences():
            self.version = None
            self._reset()  # the staging buffer may be what was damaged
            raise TornError(
                f"after the commit, the live weights differ from version {self._expected} in {listing(wrong)}"
            )

    def close(self) -> None:
        if self._relay and not self._closed:
            self._relay.stop()
        self._closed = True
        self._reset()
        self._client.reader.close()
        self._transport.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @contextmanager
    def _reset_on_failure(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            self._reset()
            raise

    def _reset(self) -> None:
        self.staged = None
        self._staged_refit.close()
        self._streamed_refit.close()
        self._client.disconnect()


def _destination(model: Weights, loader: Loader | None, derived: Set[str]) -> Destination:
    if loader is None:
        return NamedDestination(model)
    if not isinstance(model, nn.Module):
        raise RefitError("a loader needs the module that it fills, not a mapping")
    return TracedDestination(model, loader, derived)

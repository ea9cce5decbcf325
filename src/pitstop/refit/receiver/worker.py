"""Runs a receiver inside each rank of an engine."""

import logging
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import TypeVar

import torch
import torch.distributed as dist

from pitstop.refit.errors import RefitError, TornError
from pitstop.refit.model.derived import DerivedWeights
from pitstop.refit.model.inventory import Weights
from pitstop.refit.model.trace import Loader
from pitstop.refit.net import messages
from pitstop.refit.net.channel import Address, Channel, Deadline
from pitstop.refit.receiver import Receiver, Report

log = logging.getLogger("pitstop.refit")
T = TypeVar("T")


class RefitWorker:
    """Stages and verifies versions in the background on the publisher's orders, and commits when the engine says so.

    Call `attach` and `commit` on the engine's own thread, with generation paused, on every rank of the replica. `group`
    holds those ranks, if there are several, and must take CPU tensors.
    """

    def __init__(self, group: "dist.ProcessGroup | None" = None) -> None:
        self._group, self._rank = group, group.rank() if group else 0
        self._busy = threading.Lock()  # held while staging, committing and verifying
        self._reading = threading.Lock()  # held while the live weights are read back, so that they are not freed
        self._verified: int | None = None  # a version that its commit has verified already
        self._found_wrong = False
        self._receiver: Receiver | None = None
        self._channel: Channel | None = None
        self._derived: DerivedWeights | None = None
        self.torn = False  # the engine must not generate while this is set

    @property
    def version(self) -> int | None:
        """Returns the version that this rank last committed from its present publisher."""
        return self._receiver.version if self._receiver else None

    def attach(
        self,
        model: Weights,
        loader: Loader | None,
        address: str,
        replica: str,
        timeout_s: float,
        derived: DerivedWeights | None = None,
    ) -> None:
        """Takes orders from this publisher from now on, in place of any earlier one. Commits refresh `derived`."""
        if self._channel:
            self._channel.close()
        self._receiver = self._channel = None
        with ExitStack() as stack:
            names = derived.names if derived else frozenset()
            receiver = Receiver(model, address, timeout_s, loader=loader, partial=True, derived=names)
            stack.enter_context(receiver)
            if derived:
                derived.follow(receiver.filled)
            deadline = Deadline(timeout_s)
            channel = Address.decode(address).dial(0, deadline)
            stack.callback(channel.close)
            channel.call(messages.RegisterWorker(replica, self._rank), messages.Done, deadline)
            stack.pop_all()
        self._receiver, self._channel, self._derived = receiver, channel, derived
        threading.Thread(target=self._serve_orders, args=[receiver, channel], name="pitstop-stage", daemon=True).start()

    def discard(self) -> None:
        """Says that the engine has given up its weights' memory. It must not generate until a commit succeeds."""
        with self._reading:
            self.torn = True

    def commit(self, version: int, repacks: bool = False) -> None:
        """Writes `version` on every rank, or on none if any has not staged it.

        An engine that `repacks` its weights afterwards has them verified here, while they are still as they were sent.
        So has one whose steps after loading rewrite them.
        A commit that is refused leaves the replica torn if any rank's weights have failed verification.
        """
        with ExitStack() as stack:
            try:
                receiver, staged = self.together(lambda: self._ready(version, stack))
            except Exception:
                self.torn |= not self.on_all_ranks(not self._found_wrong)
                raise
            self.torn = True
            repacks |= bool(self._derived and self._derived.rewrites)
            self.together(lambda: self._write(receiver, staged, repacks), TornError)
            self.torn, self._found_wrong, self._verified = False, False, version if repacks else None

    def together(self, step: Callable[[], T], failure: type[RefitError] = RefitError) -> T:
        """Runs `step`, and raises on every rank if it raised on any. It is a collective."""
        try:
            result = step()
        except Exception:
            self.on_all_ranks(False)
            raise
        if not self.on_all_ranks(True):
            raise failure("another rank of this replica failed; its log says why")
        return result

    def on_all_ranks(self, holds: bool) -> bool:
        """Says whether `holds` is true on every rank. It is a collective."""
        if not (self._group and self._group.size() > 1):
            return holds
        failures = torch.tensor([int(not holds)], device="cpu")
        dist.all_reduce(failures, group=self._group)
        return not failures.item()

    def from_all_ranks(self, value: T) -> list[T]:
        """Returns each rank's `value`. It is a collective."""
        values = [value] * (self._group.size() if self._group else 1)
        if len(values) > 1:
            dist.all_gather_object(values, value, self._group)
        return values

    def _ready(self, version: int, stack: ExitStack) -> tuple[Receiver, Report]:
        if not self._busy.acquire(timeout=1):
            raise RefitError(f"version {version} is still being staged")
        stack.callback(self._busy.release)
        receiver = self._receiver
        if receiver is None or receiver.staged is None or receiver.staged.version != version:
            raise RefitError(f"version {version} is not staged")
        return receiver, receiver.check()

    def _write(self, receiver: Receiver, staged: Report, repacks: bool) -> None:
        receiver.write(staged)
        if repacks:
            receiver.verify()
        if self._derived:
            self._derived.refresh()

    def _serve_orders(self, receiver: Receiver, channel: Channel) -> None:
        if receiver.device.type == "cuda":  # verify beside the engine's kernels, not behind them
            torch.cuda.set_stream(torch.cuda.Stream(receiver.device))
        with suppress(RefitError):  # the publisher has gone, or another has taken its place
            while True:
                order = channel.receive(messages.Order, None)
                handle = self._stage if order.action == "stage" else self._verify
                channel.send(handle(receiver, order), Deadline(30))
        channel.close()
        with self._busy:
            receiver.close()

    def _stage(self, receiver: Receiver, order: messages.Order) -> messages.OrderResult:
        with self._busy, _short_switch_interval():
            try:
                self._verified = None
                receiver.stage(order.version, engine_busy=True)
            except Exception as error:
                log.exception("could not stage version %d", order.version)
                return messages.OrderResult(order.id, str(error))
            staged = receiver.staged
            assert staged is not None
            traffic = staged.bytes, staged.relayed
            return messages.OrderResult(order.id, None, staged.transport, staged.mode, *traffic, receiver.unused)

    def _verify(self, receiver: Receiver, order: messages.Order) -> messages.OrderResult:
        with self._busy, self._reading, _short_switch_interval():
            try:
                if self.torn:
                    raise RefitError("its weights have been released or torn since the commit")
                if self._verified != order.version:
                    receiver.verify()
            except Exception as error:
                log.exception("could not verify version %d", order.version)
                self._found_wrong |= isinstance(error, TornError)
                return messages.OrderResult(order.id, str(error), torn=isinstance(error, TornError))
            return messages.OrderResult(order.id)


@contextmanager
def _short_switch_interval() -> Iterator[None]:
    """Makes Python switch threads often for the length of the block.

    Every torch call gives up the interpreter lock, and beside an engine's busy loop it takes a whole switch interval to
    get it back. At Python's 5 ms, verifying 16 GB takes over a second.
    """
    usual = sys.getswitchinterval()
    sys.setswitchinterval(min(usual, 2e-5))
    try:
        yield
    finally:
        sys.setswitchinterval(usual)

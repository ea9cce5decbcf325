"""Checks that a transport keeps the promises of a refit.

    python -m pitstop.refit.conformance my_package:MyTransport [--device cuda]

In a test suite, call each function in `CHECKS` with a `Subject`. A check that fails raises.
"""

import argparse
import functools
import multiprocessing
import os
import signal
import sys
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch

from pitstop.refit import Publisher, Receiver, RefitError, Report, transports

_TIMEOUT_S = 5
_KINDS = {
    "odd": (torch.bfloat16, (3,)),
    "after_odd": (torch.float32, (5,)),
    "empty": (torch.float32, (0, 4)),
    "scalar": (torch.int64, ()),
    "several_buckets": (torch.float32, (700, 1000)),
}


@dataclass(frozen=True)
class Subject:
    """Names the transport and device under test, and makes the weights and publishers for the checks."""

    transport: str
    device: str = "cpu"
    bucket_mb: float = 1

    def weights(self, seed: int) -> dict[str, torch.Tensor]:
        """Makes weights from a seed. Seeds a multiple of 1000 apart give weights that differ in one element."""
        generator = torch.Generator().manual_seed(seed % 1000)
        noise = {name: 1e4 * torch.randn(shape, generator=generator) for name, (_, shape) in _KINDS.items()}
        noise["several_buckets"][0, 0] = seed
        return {name: values.to(self.device, _KINDS[name][0]) for name, values in noise.items()}

    def expect(self, tensors: dict[str, torch.Tensor], seed: int) -> None:
        expected = self.weights(seed)
        if wrong := [name for name, tensor in tensors.items() if not torch.equal(tensor, expected[name])]:
            raise AssertionError(f"{', '.join(wrong)} do not hold the weights of seed {seed}")

    @contextmanager
    def publisher(self, **options: str) -> Iterator["_RemotePublisher"]:
        """Runs a publisher in another process for the length of the block."""
        context = multiprocessing.get_context("spawn")
        ours, theirs = context.Pipe()
        process = context.Process(target=_publish_on_request, args=(theirs, self, options))
        process.start()
        theirs.close()
        try:
            yield _RemotePublisher(ours.recv(), ours, process)
        finally:
            ours.close()
            process.join(_TIMEOUT_S)
            process.kill()
            process.join()


@dataclass(frozen=True)
class _RemotePublisher:
    """Controls a publisher in another process."""

    address: str
    pipe: Any
    process: Any

    def publish(self, seed: int) -> None:
        self.pipe.send(seed)
        self.pipe.recv()

    def halt(self, how: signal.Signals) -> None:
        os.kill(self.process.pid, how)
        os.waitid(os.P_PID, self.process.pid, os.WSTOPPED | os.WEXITED | os.WNOWAIT)


def _publish_on_request(pipe: Any, subject: Subject, options: dict[str, Any]) -> None:
    if "NCCL_HOSTID" in os.environ:  # lets NCCL be checked on one GPU
        os.environ["NCCL_HOSTID"] += "-publisher"
    source = subject.weights(0)
    with Publisher(source, subject.transport, bucket_mb=subject.bucket_mb, **options) as publisher:
        pipe.send(publisher.address)
        while True:
            try:
                source |= subject.weights(pipe.recv())
            except EOFError:
                return
            pipe.send(publisher.publish())


def _refit(receiver: Receiver) -> Report:
    receiver.stage()
    return receiver.commit()


def receivers_of_different_parts_get_each_version_exactly(subject: Subject, mode: str = "staged") -> None:
    whole, part = subject.weights(100), {"after_odd": subject.weights(100)["after_odd"]}
    with subject.publisher(mode=mode) as publisher, ExitStack() as stack:
        joined = []
        for seed, newcomer in enumerate([whole, part, None, None], 1):
            publisher.publish(seed)
            if newcomer:
                joined.append((newcomer, stack.enter_context(Receiver(newcomer, publisher.address, partial=True))))
            for tensors, receiver in joined:
                _refit(receiver)
                subject.expect(tensors, seed)


def streamed_versions_arrive_exactly(subject: Subject) -> None:
    if transports.find(subject.transport).streams:
        receivers_of_different_parts_get_each_version_exactly(subject, "streamed")


def deltas_and_relayed_versions_arrive_exactly(subject: Subject) -> None:
    targets = [subject.weights(100), subject.weights(101)]
    with subject.publisher(delta="on") as publisher, ExitStack() as stack:
        receivers = [stack.enter_context(Receiver(target, publisher.address)) for target in targets]
        for seed in (1, 1001, 2001):
            publisher.publish(seed)
            first, second = map(_refit, receivers)
            for target in targets:
                subject.expect(target, seed)
            assert seed == 1 or first.bytes < 1000, f"a change to one weight took {first.bytes} bytes"
            assert second.relayed == (second.bytes if receivers[0]._relay else 0), "one could not read from the other"


def a_staged_version_outlasts_later_ones_and_its_publisher(subject: Subject) -> None:
    target = subject.weights(100)
    with subject.publisher() as publisher, Receiver(target, publisher.address) as receiver:
        publisher.publish(1)
        receiver.stage()
        for seed in (2, 3, 4):
            publisher.publish(seed)
        subject.expect(target, 100)
        publisher.halt(signal.SIGKILL)
        receiver.commit()
        subject.expect(target, 1)


def a_publisher_that_fails_in_mid_transfer_does_no_harm(subject: Subject) -> None:
    """Halts the publisher between the grant and the read, which may succeed or fail in time, but not hang or lie."""
    target = subject.weights(100)
    with subject.publisher() as publisher, Receiver(target, publisher.address, _TIMEOUT_S) as receiver:
        staged_refit: Any = receiver._staged_refit
        fetch = staged_refit._fetch
        for seed, how in ((1, signal.SIGSTOP), (3, signal.SIGKILL)):
            publisher.publish(seed)
            staged_refit._fetch = fetch
            _refit(receiver)
            publisher.publish(seed + 1)
            staged_refit._fetch = _after(functools.partial(publisher.halt, how), fetch)
            began = time.monotonic()
            try:
                _refit(receiver)
            except RefitError as error:
                assert "publisher rank 0" in str(error), f"the error does not name the peer: {error}"
                subject.expect(target, seed)
            else:
                subject.expect(target, seed + 1)
            assert time.monotonic() - began < 3 * _TIMEOUT_S, "the read outlasted its deadline"
            os.kill(publisher.process.pid, signal.SIGCONT)


def _after(first: Callable[[], None], then: Callable[..., Any]) -> Callable[..., Any]:
    def both(*arguments: Any) -> Any:
        first()
        return then(*arguments)

    return both


CHECKS: list[Callable[[Subject], None]] = [
    receivers_of_different_parts_get_each_version_exactly,
    streamed_versions_arrive_exactly,
    deltas_and_relayed_versions_arrive_exactly,
    a_staged_version_outlasts_later_ones_and_its_publisher,
    a_publisher_that_fails_in_mid_transfer_does_no_harm,
]


def main() -> int:
    parser = argparse.ArgumentParser(description="Check a transport.")
    parser.add_argument("transport", help="a name, or module:Class")
    parser.add_argument("--device", default="cpu")
    options = parser.parse_args()
    try:
        transports.choose(options.transport, on_gpu=options.device != "cpu", one_host=True)
    except RefitError as error:
        parser.error(str(error))
    failed = 0
    for check in CHECKS:
        try:
            check(Subject(options.transport, options.device))
            print(f"ok      {check.__name__}", flush=True)
        except Exception:
            failed += 1
            print(f"FAILED  {check.__name__}\n{traceback.format_exc()}", flush=True)
    print(f"{len(CHECKS) - failed} passed, {failed} failed")
    return int(failed > 0)


if __name__ == "__main__":
    sys.exit(main())

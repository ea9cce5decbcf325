"""Receivers that pass a version on to each other."""

import itertools
import multiprocessing
import os
import random
import signal
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from pitstop.refit import Publisher, Receiver, RefitError
from pitstop.refit.net import messages
from pitstop.refit.net.channel import Address, Deadline
from pitstop.refit.publisher.relay_router import RelayRouter
from pitstop.refit.receiver import download
from tests.refit.test_delta import size, weights
from tests.support.tensors import assert_same_bits, nudge


@contextmanager
def fleet(publisher, targets, **options):
    with ExitStack() as stack:
        yield [stack.enter_context(Receiver(target, publisher.address, **options)) for target in targets]


def refit(receiver):
    receiver.stage()
    return receiver.commit()


def refit_at_once(receivers):
    with ThreadPoolExecutor(len(receivers)) as threads:
        return list(threads.map(refit, receivers))


def from_the_publisher(reports):
    return sum(report.bytes - report.relayed for report in reports)


@pytest.mark.parametrize("delta", ["off", "on"])
@pytest.mark.parametrize(
    ("transport", "device"),
    [("nixl", "cpu"), ("collective", "cpu"), pytest.param("nixl", "cuda", marks=pytest.mark.gpu)],
)
def test_eight_receivers_cost_the_publisher_what_one_does(transport, device, delta):
    source, targets = weights(device), [weights(device) for _ in range(8)]
    with Publisher(source, transport, delta=delta, bucket_mb=0.1) as publisher, fleet(publisher, targets) as receivers:
        for version in range(3):
            nudge(source, 0.01)
            publisher.publish()
            reports = refit_at_once(receivers)
            assert {report.bytes for report in reports} == {from_the_publisher(reports)}
            assert (reports[0].bytes < size(source) / 50) == (delta == "on" and version > 0)
            for target in targets:
                assert_same_bits(target, source)


def test_a_newcomer_and_a_receiver_of_one_part_are_served_by_those_who_have_patched():
    source, first, late, part = weights(), weights(), weights(), {"b": weights()["b"]}
    with (
        Publisher(source, "nixl", delta="on") as publisher,
        fleet(publisher, [first, late, part], partial=True) as receivers,
    ):
        for _ in range(2):
            nudge(source, 0.01)
            publisher.publish()
            refit(receivers[0])
        assert from_the_publisher(refit_at_once(receivers[1:])) == 0
    assert_same_bits(late, source)
    assert torch.equal(part["b"], source["b"])


def test_without_relay_every_receiver_reads_from_the_publisher():
    source, targets = weights(), [weights(), weights()]
    with Publisher(source, "nixl", relay=False) as publisher, fleet(publisher, targets) as receivers:
        publisher.publish()
        assert [refit(receiver).relayed for receiver in receivers] == [0, 0]
    for target in targets:
        assert_same_bits(target, source)


def test_a_relay_whose_bytes_are_wrong_is_routed_around():
    source, targets = weights(), [weights() for _ in range(3)]
    with Publisher(source, "nixl", bucket_mb=0.1) as publisher, fleet(publisher, targets) as (first, *others):
        publisher.publish()
        refit(first)
        first._staged_refit._buffer._data.region.data[::1000] ^= 1
        assert from_the_publisher([refit(receiver) for receiver in others]) < 1.01 * size(source)
    for target in targets[1:]:
        assert_same_bits(target, source)


def _relay_forever(pipe, address):
    with Receiver(weights(), address) as receiver:
        while True:
            pipe.send(receiver.stage(pipe.recv()))


@pytest.mark.slow
@pytest.mark.parametrize("transport", ["nixl", "nixl over tcp", "collective"])
def test_a_relay_that_stops_or_dies_before_or_during_a_read_is_routed_around(transport, monkeypatch):
    if transport.endswith("tcp"):
        monkeypatch.setenv("UCX_TLS", "tcp")
    monkeypatch.setattr(download, "_SILENCE_S", 0.5)
    monkeypatch.setattr(download, "_ROUND_S", 0)
    source, targets = weights(), [weights(), weights()]
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    with (
        Publisher(source, transport.split()[0], delta="off", bucket_mb=0.1) as publisher,
        fleet(publisher, targets, timeout_s=6) as receivers,
    ):
        relay = context.Process(target=_relay_forever, args=(theirs, publisher.address))
        relay.start()

        def halt(how):
            os.kill(relay.pid, how)
            os.waitid(os.P_PID, relay.pid, os.WSTOPPED | os.WEXITED | os.WNOWAIT)

        try:
            copy = receivers[0]._client.reader.copy
            for how, at_read in ((signal.SIGSTOP, None), (signal.SIGSTOP, 3), (signal.SIGKILL, 3)):
                nudge(source, 0.5)
                ours.send(publisher.publish())
                ours.recv()
                reads = []

                def halting(*arguments, how=how, at_read=at_read, reads=reads):
                    reads.append(arguments)
                    if len(reads) == at_read:
                        halt(how)
                    copy(*arguments)

                monkeypatch.setattr(receivers[0]._client.reader, "copy", halting)
                if at_read is None:
                    halt(how)
                reports = [refit(receiver) for receiver in receivers]
                assert (reports[0].relayed > 0) == (at_read is not None)
                assert from_the_publisher(reports) < 1.01 * size(source)
                for target in targets:
                    assert_same_bits(target, source)
                os.kill(relay.pid, signal.SIGCONT)
        finally:
            relay.kill()
            relay.join()


def test_a_relay_asks_for_the_token():
    with Publisher(weights(), "nixl") as publisher, Receiver(weights(), publisher.address) as receiver:
        endpoint, deadline = receiver._relay.endpoint, Deadline(5)
        with pytest.raises(RefitError, match="wrong token"):
            Address("guess", ()).dial_relay(endpoint, deadline)
        with (
            closing(Address.decode(publisher.address).dial_relay(endpoint, deadline)) as channel,
            pytest.raises(RefitError, match="not fetching this version"),
        ):
            channel.call(messages.Locate([1], 0), messages.Located, deadline)


def upstream_of(router, port, digests):
    routes = router.route(port, messages.RouteRequest(("host", port), digests, []))
    return [relay and relay[1] for relay in routes.upstream]


def hops(port, upstream):
    return 0 if port is None else 1 + hops(upstream[port], upstream)


@given(st.lists(st.tuples(st.integers(0, 29), st.booleans()), max_size=100), st.integers(0, 2**64 - 1))
def test_whoever_joins_or_leaves_every_receiver_reaches_the_publisher_which_serves_one(events, digest):
    router, present = RelayRouter(), set()
    for port, joins in events:
        if joins:
            upstream_of(router, port, [digest])
            present.add(port)
        else:
            router.forget(port)
            present.discard(port)
    upstream = {port: upstream_of(router, port, [digest])[0] for port in present}
    assert list(upstream.values()).count(None) == bool(present)
    assert all(hops(port, upstream) <= len(present) for port in present)


def test_a_relay_that_failed_is_passed_over_only_for_what_it_failed_at_and_keeps_its_place():
    router = RelayRouter()
    for port in (1, 2, 3):
        upstream_of(router, port, [10, 11])
    assert router.route(3, messages.RouteRequest(("host", 3), [10], [("host", 2)])).upstream == [("host", 1)]
    assert upstream_of(router, 3, [10, 11]) == [1, 2] and upstream_of(router, 2, [10, 11]) == [1, 1]


def test_a_long_line_is_shallow_and_evenly_loaded():
    router, digests = RelayRouter(), [random.Random(seed).getrandbits(64) for seed in range(128)]
    routes = [upstream_of(router, port, digests) for port in range(256)]
    assert max(Counter(itertools.chain(*routes)).values()) < 1.4 * len(digests)
    assert sum(hops(255, upstream) for upstream in zip(*routes, strict=True)) < 256 / 4 * len(digests)

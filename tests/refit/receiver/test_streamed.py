"""A streamed version arrives through windows during the commit, with no snapshot."""

import itertools
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from pitstop.refit import Publisher, Receiver, RefitError, TornError, transports
from pitstop.refit.layout.buckets import HEADER_BYTES
from pitstop.refit.ops import memory
from pitstop.refit.ops.copies import Copies
from pitstop.refit.publisher.windows import WindowPool
from pitstop.refit.receiver import streamed
from tests.refit.model.test_trace import MORE_THAN_COPIES, Engine, assert_refits_like_the_loader
from tests.refit.test_refit import assert_three_refits, refit, weights
from tests.support.tensors import assert_same_bits, copy_of, scramble


@pytest.fixture
def via(via):
    if not transports.find(via.transport).streams:
        pytest.skip("this transport does not stream")
    return via


def test_a_streamed_version_arrives_through_two_windows_and_no_snapshot(via, monkeypatch):
    transport, sizes = transports.find(via.transport), []
    allocate = transport.allocate
    monkeypatch.setattr(transport, "allocate", lambda *a: sizes.append(a[1]) or allocate(*a))
    source, target = (weights(via.device, big=(3000, 1000), small=(5,)) for _ in range(2))
    report = assert_three_refits(source, target, via.transport, mode="streamed", bucket_mb=1)
    assert (report.mode, report.bytes) == ("streamed", 12_000_032)
    assert max(sizes) == 2**20 + 256 and len(sizes) == 2 + transport.crosses_hosts  # a receiver that copies has one


def test_the_next_bucket_is_filled_once_and_while_the_last_is_being_written(monkeypatch):
    source, target = (weights("cpu", big=(4, 2**18)) for _ in range(2))
    fill, fills, waited = WindowPool._fill, threading.Semaphore(0), []
    monkeypatch.setattr(WindowPool, "_fill", lambda *arguments: (fill(*arguments), fills.release())[0])

    def write_slowly(*arguments):
        for _ in range(min(4, len(waited) + 2) - sum(waited)):
            assert fills.acquire(timeout=10)
        waited.append(min(4, len(waited) + 2) - sum(waited))
        return Copies(*arguments)

    monkeypatch.setattr(streamed, "Copies", write_slowly)
    with Publisher(source, mode="streamed", bucket_mb=1) as publisher, Receiver(target, publisher.address) as receiver:
        refit(publisher, receiver)
    assert waited == [2, 1, 1, 0] and not fills.acquire(blocking=False)
    assert_same_bits(target, source)


@pytest.mark.parametrize("case", ["quantised", "repacked"])
@pytest.mark.parametrize("bucket_mb", [1e-5, 1])
def test_fused_padded_and_native_tensors_stream_like_the_loader(via, case, bucket_mb):
    handlers, native = MORE_THAN_COPIES[case]
    engine = Engine(1, **handlers)
    assert assert_refits_like_the_loader(engine, *via, mode="streamed", bucket_mb=bucket_mb).mode == "streamed"
    assert engine.loaded == native


def test_more_receivers_than_windows_stream_at_once(via):
    source, targets = weights(via.device), [weights(via.device) for _ in range(5)]

    def receive(target):
        with Receiver(target, publisher.address) as receiver:
            receiver.stage()
            receiver.commit()

    with (
        Publisher(source, via.transport, mode="streamed", bucket_mb=2e-4) as publisher,
        ThreadPoolExecutor(5) as pool,
    ):
        publisher.publish()
        list(pool.map(receive, targets))
    for target in targets:
        assert_same_bits(target, source)


@pytest.mark.parametrize(
    ("transport", "free", "publishes", "receives"),
    [
        ("shm", [10**9, 0], "staged", "staged"),  # a mapping takes no room
        ("shm", [10_000], "streamed", "streamed"),  # the snapshot fits, but not beside an optimizer
        ("nixl", [10**9, 10**9], "staged", "staged"),
        ("nixl", [10**9, 1000], "staged", "streamed"),
        ("disk", [0, 0], "staged", "staged"),
    ],
)
def test_auto_streams_where_a_snapshot_or_a_staging_buffer_would_not_fit(
    transport, free, publishes, receives, monkeypatch
):
    source, target = weights("cpu"), weights("cpu")
    monkeypatch.setattr(memory, "free_bytes", lambda _: free[0])
    with Publisher(source, transport, mode="auto", bucket_mb=1e-3) as publisher:
        monkeypatch.setattr(memory, "free_bytes", lambda _: free[-1])
        with Receiver(target, publisher.address) as receiver:
            for _ in range(3):
                scramble(source)
                assert (publisher.mode, refit(publisher, receiver).mode) == (publishes, receives)
                assert_same_bits(target, source)


def test_free_memory_is_measured():
    assert memory.fits(1 << 20, torch.device("cpu")) and not memory.fits(1 << 50, torch.device("cpu"))


def test_a_version_that_is_gone_before_the_commit_leaves_the_weights_alone():
    source, target = weights("cpu"), weights("cpu")
    before = copy_of(target)
    with Publisher(source, mode="streamed") as publisher, Receiver(target, publisher.address) as receiver:
        publisher.publish()
        receiver.stage()
        publisher.publish()
        with pytest.raises(RefitError, match="a later version has replaced the model") as caught:
            receiver.commit()
    assert not isinstance(caught.value, TornError)
    assert_same_bits(target, before)


def test_a_model_that_changed_after_its_publish_is_not_streamed():
    source, target = weights("cpu"), weights("cpu")
    before = copy_of(target)
    with Publisher(source, mode="streamed") as publisher, Receiver(target, publisher.address) as receiver:
        receiver.stage(publisher.publish())
        source["b"] += 1
        with pytest.raises(RefitError, match="b changed after it was published"):
            receiver.commit()
    assert_same_bits(target, before)


def test_damage_in_mid_stream_is_torn_until_a_whole_refit(monkeypatch):
    source, target = weights("cpu"), weights("cpu")
    with (
        Publisher(source, "nixl", mode="streamed", bucket_mb=1e-3) as publisher,
        Receiver(target, publisher.address) as receiver,
    ):
        copy, calls = receiver._client.reader.copy, itertools.count(1)

        def damage_the_third(reads, into, *rest):
            copy(reads, into, *rest)
            into.data[HEADER_BYTES] ^= next(calls) == 3

        monkeypatch.setattr(receiver._client.reader, "copy", damage_the_third)
        with pytest.raises(TornError, match="wrong digest"):
            refit(publisher, receiver)
        assert receiver.version is None
        refit(publisher, receiver)
    assert_same_bits(target, source)

"""A publisher in another process, and peers that die, stop or talk nonsense."""

import multiprocessing
import os
import signal
import socket
from contextlib import closing, contextmanager

import psutil
import pytest
import torch

from pitstop.refit import Publisher, Receiver, RefitError, transports, wire
from tests.support.tensors import assert_same_bits, copy_of


def weights(seed, device="cpu"):
    generator = torch.Generator().manual_seed(seed)
    return {name: torch.randn(1000, 1000, generator=generator).to(device) for name in "ab"}


def publish_on_request(pipe, transport, device):
    source = weights(0, device)
    with Publisher(source, transport) as publisher:
        pipe.send(publisher.address)
        while True:
            source |= weights(pipe.recv(), device)
            pipe.send(publisher.publish())


@contextmanager
def remote_publisher(transport, device="cpu"):
    """Yields the address, a function that publishes `weights(seed)`, and the process."""
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    process = context.Process(target=publish_on_request, args=(theirs, transport, device))
    process.start()
    theirs.close()
    try:
        yield ours.recv(), lambda seed: (ours.send(seed), ours.recv()), process
    finally:
        process.kill()
        process.join()


def halt(process, how):
    os.kill(process.pid, how)
    os.waitid(os.P_PID, process.pid, os.WSTOPPED | os.WEXITED | os.WNOWAIT)


def test_a_stopped_publisher_times_out_by_name_and_a_killed_one_leaves_the_weights_whole(route):
    target = weights(99, route.device)
    with remote_publisher(*route) as (address, publish, process), Receiver(target, address, timeout_s=3) as receiver:
        for seed in (1, 2, 3):
            publish(seed)
            receiver.stage()
            receiver.commit()
            assert_same_bits(target, weights(seed))

        publish(4)
        halt(process, signal.SIGSTOP)
        with pytest.raises(RefitError, match=r"publisher rank 0 at 127\.0\.0\.1:\d+ did not answer within 3 s"):
            receiver.stage()
        assert_same_bits(target, weights(3))

        os.kill(process.pid, signal.SIGCONT)
        receiver.stage()
        process.kill()
        process.join()
        receiver.commit()
        assert_same_bits(target, weights(4))
        with pytest.raises(RefitError, match="publisher rank 0"):
            receiver.stage()
        assert_same_bits(target, weights(4))


@pytest.mark.parametrize("fault", [signal.SIGSTOP, signal.SIGKILL], ids=["stopped", "killed"])
def test_a_nixl_read_over_tcp_ends_when_the_publisher_fails_after_granting_it(fault, monkeypatch):
    monkeypatch.setenv("UCX_TLS", "tcp")
    target = weights(99)
    with remote_publisher("nixl") as (address, publish, process), Receiver(target, address, timeout_s=3) as receiver:
        publish(1)
        receiver.stage()
        receiver.commit()
        publish(2)
        fetch = receiver._reader.fetch
        with monkeypatch.context() as patch:
            patch.setattr(receiver._reader, "fetch", lambda *a: (halt(process, fault), fetch(*a))[1])
            with pytest.raises(RefitError, match="NIXL read from publisher rank 0"):
                receiver.stage()
        assert_same_bits(target, weights(1))
        if fault == signal.SIGSTOP:
            os.kill(process.pid, signal.SIGCONT)
            receiver.stage()
            receiver.commit()
            assert_same_bits(target, weights(2))


def test_a_wrong_token_is_refused_and_no_error_shows_the_right_one():
    with Publisher(weights(0)) as publisher:
        token = wire.Address.decode(publisher.address).token
        with pytest.raises(RefitError, match="wrong token"):
            Receiver(weights(1), publisher.address.replace(token, "guess"))
    with pytest.raises(RefitError, match="cannot reach publisher rank 0") as caught:
        Receiver(weights(1), publisher.address)
    assert token not in str(caught.value)


@pytest.mark.parametrize("junk", [b"GET / HTTP/1.1\r\n\r\n", b"\0\0\0\3abc", b"\xff" * 64])
def test_junk_ends_its_connection_and_nothing_else(junk):
    source, target = weights(0), weights(1)
    with Publisher(source) as publisher, Receiver(target, publisher.address) as receiver:
        with closing(socket.create_connection(wire.Address.decode(publisher.address).endpoints[0], 10)) as stranger:
            stranger.sendall(junk)
            assert stranger.recv(100) == b""
        publisher.publish()
        receiver.stage()
        receiver.commit()
    assert_same_bits(target, copy_of(source))


def test_an_address_that_is_not_one_is_refused():
    with pytest.raises(RefitError, match="not a publisher's address"):
        Receiver(weights(0), "localhost:8000")


def test_by_default_everything_listens_on_loopback(monkeypatch):
    monkeypatch.delenv("UCX_NET_DEVICES")
    with Publisher(weights(0), "nixl") as publisher:
        publisher.publish()
        listening = {c.laddr.ip for c in psutil.Process().net_connections() if c.status == psutil.CONN_LISTEN}
    assert listening == {"127.0.0.1"}


def test_between_hosts_auto_takes_nixl_and_a_mapping_is_refused():
    assert transports.choose("auto", on_gpu=True, one_host=False) == "nixl"
    with pytest.raises(RefitError, match="shm cannot reach another host; use nixl"):
        transports.choose("shm", on_gpu=False, one_host=False)

"""A publisher in another process, and peers that die, stop or talk nonsense."""

import os
import signal
import socket
from contextlib import closing

import psutil
import pytest

from pitstop.refit import Publisher, Receiver, RefitError, transports
from pitstop.refit.conformance import Subject, a_publisher_that_fails_in_mid_transfer_does_no_harm
from pitstop.refit.net.channel import Address
from tests.support.tensors import assert_same_bits, copy_of

SUBJECT = Subject("shm")
weights = SUBJECT.weights


def test_a_stopped_publisher_times_out_by_name_and_serves_again_when_it_continues():
    target = weights(99)
    with SUBJECT.publisher() as publisher, Receiver(target, publisher.address, timeout_s=2) as receiver:
        publisher.publish(1)
        publisher.halt(signal.SIGSTOP)
        with pytest.raises(RefitError, match=r"publisher rank 0 at 127\.0\.0\.1:\d+ did not answer within 2 s"):
            receiver.stage()
        os.kill(publisher.process.pid, signal.SIGCONT)
        receiver.stage()
        receiver.commit()
        publisher.halt(signal.SIGKILL)
        with pytest.raises(RefitError, match="publisher rank 0"):
            receiver.stage()
    assert_same_bits(target, weights(1))


@pytest.mark.slow
def test_a_nixl_read_over_tcp_ends_when_the_publisher_fails(monkeypatch):
    monkeypatch.setenv("UCX_TLS", "tcp")
    a_publisher_that_fails_in_mid_transfer_does_no_harm(Subject("nixl"))


def test_a_wrong_token_is_refused_and_no_error_shows_the_right_one():
    with Publisher(weights(0)) as publisher:
        token = Address.decode(publisher.address).token
        with pytest.raises(RefitError, match="wrong token"):
            Receiver(weights(1), publisher.address.replace(token, "guess"))
    with pytest.raises(RefitError, match="cannot reach publisher rank 0") as caught:
        Receiver(weights(1), publisher.address)
    assert token not in str(caught.value)


@pytest.mark.parametrize("junk", [b"GET / HTTP/1.1\r\n\r\n", b"\0\0\0\3abc", b"\xff" * 64])
def test_junk_ends_its_connection_and_nothing_else(junk):
    source, target = weights(0), weights(1)
    with Publisher(source) as publisher, Receiver(target, publisher.address) as receiver:
        with closing(socket.create_connection(Address.decode(publisher.address).endpoints[0], 10)) as stranger:
            stranger.sendall(junk)
            assert stranger.recv(100) == b""
        publisher.publish()
        receiver.stage()
        receiver.commit()
    assert_same_bits(target, copy_of(source))


def test_shared_memory_works_in_a_python_built_as_condas_is(monkeypatch):
    monkeypatch.delattr(os, "memfd_create", raising=False)
    target = weights(1)
    with Publisher(weights(0), "shm") as publisher, Receiver(target, publisher.address) as receiver:
        receiver.stage(publisher.publish())
        receiver.commit()
    assert_same_bits(target, weights(0))


def test_an_address_that_is_not_one_is_refused():
    with pytest.raises(RefitError, match="not a publisher's address"):
        Receiver(weights(0), "localhost:8000")


@pytest.mark.parametrize("transport", ["nixl", "collective"])
def test_by_default_everything_listens_on_loopback(transport, monkeypatch):
    monkeypatch.delenv("UCX_NET_DEVICES")
    monkeypatch.delenv("GLOO_SOCKET_IFNAME")
    with Publisher(weights(0), transport) as publisher, Receiver(weights(1), publisher.address) as receiver:
        receiver.stage(publisher.publish())
        listening = {c.laddr.ip for c in psutil.Process().net_connections() if c.status == psutil.CONN_LISTEN}
    assert listening == {"127.0.0.1"}


def test_between_hosts_auto_takes_nixl_and_a_mapping_is_refused():
    assert transports.choose("auto", on_gpu=True, one_host=False) == "nixl"
    with pytest.raises(RefitError, match="shm cannot reach another host; use nixl"):
        transports.choose("shm", on_gpu=False, one_host=False)

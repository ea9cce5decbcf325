"""Carries control messages over a socket.

A frame is a 4-byte length and one MessagePack struct. Nothing is unpickled.
"""

from __future__ import annotations

import socket
import time
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, TypeVar

import msgspec

from pitstop.refit.errors import RefitError, RefusedError
from pitstop.refit.net.messages import DECODER, PROTOCOL, ControlMessage, Done, Endpoint, Hello, Refused

MAX_HELLO_BYTES = 1 << 10
MAX_MESSAGE_BYTES = 1 << 28
M = TypeVar("M", bound=ControlMessage)


class Deadline:
    """Counts down a timeout, so that several waits can share it."""

    def __init__(self, seconds: float) -> None:
        self.seconds = seconds
        self._end = time.monotonic() + seconds

    @property
    def left(self) -> float:
        return max(0.0, self._end - time.monotonic())


@dataclass(frozen=True)
class Address:
    """Says where a publisher's ranks listen, and holds the token that they ask for."""

    token: str = field(repr=False)
    endpoints: tuple[Endpoint, ...]

    def encode(self) -> str:
        return f"pitstop://{self.token}@" + ",".join(f"{host}:{port}" for host, port in self.endpoints)

    @staticmethod
    def decode(text: str) -> Address:
        token, _, ranks = str(text).strip().removeprefix("pitstop://").rpartition("@")
        pairs = [rank.rpartition(":") for rank in ranks.split(",")]
        if not (token and all(host and port.isdecimal() and int(port) < 65536 for host, _, port in pairs)):
            raise RefitError("that is not a publisher's address; pass `publisher.address` as it is")
        return Address(token, tuple((host, int(port)) for host, _, port in pairs))

    def peer(self, rank: int) -> str:
        return "publisher rank {} at {}:{}".format(rank, *self.endpoints[rank])

    def dial(self, rank: int, deadline: Deadline) -> Channel:
        """Connects to a publisher rank and presents the token."""
        return self._dial(self.endpoints[rank], self.peer(rank), deadline)

    def dial_relay(self, endpoint: Endpoint, deadline: Deadline) -> Channel:
        return self._dial(endpoint, "the relay at {}:{}".format(*endpoint), deadline)

    def _dial(self, endpoint: Endpoint, peer: str, deadline: Deadline) -> Channel:
        try:
            channel = Channel(socket.create_connection(endpoint, max(deadline.left, 1e-3)), peer)
        except OSError as error:
            raise RefitError(f"cannot reach {peer}: {error}") from error
        try:
            channel.call(Hello(PROTOCOL, self.token), Done, deadline)
        except BaseException:
            channel.close()
            raise
        return channel


class Channel:
    """Sends and receives messages on one connection. Every failure is a RefitError that names the peer."""

    def __init__(self, connection: socket.socket, peer: str) -> None:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        self._socket = connection
        self._received = bytearray()  # outlives a timeout, so that a late reply is still a whole frame
        self.peer = peer
        self.session: dict[str, Any] = {}  # state that the transport keeps for as long as this connection lasts
        self.local_host: str = connection.getsockname()[0]

    def send(self, message: ControlMessage, deadline: Deadline) -> None:
        body = msgspec.msgpack.encode(message)
        try:
            self._socket.settimeout(max(deadline.left, 1e-3))
            self._socket.sendall(len(body).to_bytes(4) + body)
        except OSError as error:
            raise RefitError(f"lost {self.peer}: {error}") from error

    def receive(self, expected: type[M], deadline: Deadline | None, limit: int = MAX_MESSAGE_BYTES) -> M:
        """Returns the next message. Without a deadline it waits until the peer speaks or the connection closes."""
        self._fill(4, deadline)
        size = int.from_bytes(self._received[:4])
        if size > limit:
            raise RefitError(f"{self.peer} sent a message of {size} bytes; the limit is {limit}")
        self._fill(4 + size, deadline)
        body, self._received = self._received[4 : 4 + size], self._received[4 + size :]
        try:
            message = DECODER.decode(body)
        except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
            raise RefitError(f"{self.peer} sent a malformed message: {error}") from error
        if isinstance(message, Refused):
            raise RefusedError(f"{self.peer}: {message.reason}")
        if not isinstance(message, expected):
            raise RefitError(f"{self.peer} sent {type(message).__name__} in place of {expected.__name__}")
        return message

    def call(self, message: ControlMessage, expected: type[M], deadline: Deadline) -> M:
        self.send(message, deadline)
        return self.receive(expected, deadline)

    def close(self) -> None:
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)  # wakes a thread that is receiving
        self._socket.close()

    def _fill(self, size: int, deadline: Deadline | None) -> None:
        while len(self._received) < size:
            try:
                self._socket.settimeout(max(deadline.left, 1e-3) if deadline else None)
                chunk = self._socket.recv(1 << 16)
            except OSError as error:
                if deadline and isinstance(error, TimeoutError):
                    raise RefitError(f"{self.peer} did not answer within {deadline.seconds:g} s") from None
                raise RefitError(f"lost {self.peer}: {error}") from error
            if not chunk:
                raise RefitError(f"lost {self.peer}: the connection closed")
            self._received += chunk

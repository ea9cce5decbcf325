"""Runs the socket on which a publisher rank or a relay answers peers that have the token."""

import hmac
import logging
import socket
import threading
from contextlib import ExitStack, suppress
from typing import Protocol

from pitstop.refit.errors import RefitError
from pitstop.refit.net import messages
from pitstop.refit.net.channel import MAX_HELLO_BYTES, Channel, Deadline

log = logging.getLogger("pitstop.refit")
_TIMEOUT_S = 30  # for a peer to say hello, or to take a reply
_RETRY_S = 0.1


class RequestHandler(Protocol):
    """Answers a `MessageServer`'s requests. It is called on one thread for each connection."""

    def answer(self, channel: Channel, request: messages.ControlMessage) -> messages.ControlMessage | None:
        """Returns the reply, or None for a request that has none."""

    def forget(self, channel: Channel) -> None:
        """Drops what it holds for a connection that the server no longer reads."""

    def close(self) -> None:
        """Wakes the connections that wait in `answer`."""


def listen(host: str) -> socket.socket:
    try:
        return socket.create_server((host, 0), backlog=1024)
    except OSError as error:
        raise RefitError(f"cannot listen on {host}: {error}") from error


class MessageServer:
    """Accepts connections, checks their token and protocol version, and passes their requests to a handler."""

    def __init__(self, listener: socket.socket, token: str, handler: RequestHandler) -> None:
        self._listener, self._token, self._handler = listener, token, handler
        self._connections: dict[Channel, threading.Thread] = {}
        self._closing = threading.Event()
        self._acceptor = threading.Thread(target=self._accept, name="pitstop-server", daemon=True)
        self._acceptor.start()

    def close(self) -> None:
        self._closing.set()
        with suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)
        self._acceptor.join(_TIMEOUT_S)
        self._listener.close()
        self._handler.close()
        for channel, thread in list(self._connections.items()):
            channel.close()
            thread.join(_TIMEOUT_S)

    def _accept(self) -> None:
        """Accepts until `close`. A lack of descriptors, memory or threads passes, and peers wait in the backlog."""
        failing = False
        while not self._closing.is_set():
            try:
                self._accept_one()
                failing = False
            except (OSError, RuntimeError) as error:
                if not self._closing.wait(_RETRY_S) and not failing:
                    log.warning("cannot accept a connection, and will keep trying: %s", error)
                failing = True

    def _accept_one(self) -> None:
        connection, (host, port, *_) = self._listener.accept()
        with ExitStack() as undo:
            undo.callback(connection.close)
            channel = Channel(connection, f"the peer at {host}:{port}")
            self._connections[channel] = thread = threading.Thread(target=self._serve, args=[channel], daemon=True)
            undo.callback(self._connections.pop, channel)
            thread.start()
            undo.pop_all()

    def _serve(self, channel: Channel) -> None:
        try:
            self._greet(channel)
            while True:
                request = channel.receive(messages.ControlMessage, None)
                if reply := self._answer(channel, request):
                    channel.send(reply, Deadline(_TIMEOUT_S))
                elif isinstance(request, messages.RegisterWorker):  # the handler has taken the connection over
                    return
        except RefitError as error:
            log.debug("%s", error)
            channel.close()
        finally:
            self._handler.forget(channel)
            del self._connections[channel]

    def _greet(self, channel: Channel) -> None:
        deadline = Deadline(_TIMEOUT_S)
        hello = channel.receive(messages.Hello, deadline, MAX_HELLO_BYTES)
        if not hmac.compare_digest(hello.token.encode(), self._token.encode()):
            reason = "wrong token; the address belongs to another publisher"
        elif hello.protocol != messages.PROTOCOL:
            reason = (
                f"it speaks refit protocol {messages.PROTOCOL}, not {hello.protocol}; install one version of Pitstop"
            )
        else:
            channel.send(messages.Done(), deadline)
            return
        channel.send(messages.Refused(reason), deadline)
        raise RefitError(f"refused {channel.peer}: {reason}")

    def _answer(self, channel: Channel, request: messages.ControlMessage) -> messages.ControlMessage | None:
        try:
            return self._handler.answer(channel, request)
        except RefitError as error:
            return messages.Refused(str(error))
        except Exception as error:  # such as running out of memory while recutting a snapshot
            log.exception("could not answer %s", type(request).__name__)
            return messages.Refused(f"{type(error).__name__}: {error}")

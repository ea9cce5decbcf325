"""The socket on which one publisher rank answers receivers, followers and the controller."""

import hmac
import logging
import socket
import threading
from contextlib import suppress
from typing import Any

from pitstop.refit import wire
from pitstop.refit.errors import RefitError
from pitstop.refit.shelf import Shelf
from pitstop.refit.switchboard import Switchboard
from pitstop.refit.wire import Channel, Deadline

log = logging.getLogger("pitstop.refit")
_PATIENCE_S = 30  # for a peer to say hello, or to take a reply


class Service:
    def __init__(self, listener: socket.socket, token: str, offer: wire.Offer, shelf: Shelf) -> None:
        self._listener, self._token, self._offer, self._shelf = listener, token, offer, shelf
        self._switchboard = Switchboard()
        self._connections: dict[Channel, threading.Thread] = {}
        self._acceptor = threading.Thread(target=self._accept, name="pitstop-publisher", daemon=True)
        self._acceptor.start()

    def close(self) -> None:
        with suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)
        self._acceptor.join(_PATIENCE_S)
        self._listener.close()
        self._switchboard.close()
        for channel, thread in list(self._connections.items()):
            channel.close()
            thread.join(_PATIENCE_S)

    def _accept(self) -> None:
        while True:
            try:
                connection, (host, port, *_) = self._listener.accept()
            except ConnectionAbortedError:
                continue
            except OSError:
                return
            channel = Channel(connection, f"the peer at {host}:{port}")
            self._connections[channel] = thread = threading.Thread(target=self._serve, args=[channel], daemon=True)
            thread.start()

    def _serve(self, channel: Channel) -> None:
        session: dict[str, Any] = {}  # the transport's
        try:
            self._greet(channel)
            while not isinstance(request := channel.receive(wire.Message, None), wire.Follow):
                if reply := self._answer(channel, request, session):
                    channel.send(reply, Deadline(_PATIENCE_S))
            self._switchboard.join(request, channel)
        except RefitError as error:
            log.debug("%s", error)
            channel.close()
        finally:
            self._shelf.forget(channel)
            del self._connections[channel]

    def _greet(self, channel: Channel) -> None:
        deadline = Deadline(_PATIENCE_S)
        hello = channel.receive(wire.Hello, deadline, wire.MAX_HELLO_BYTES)
        if not hmac.compare_digest(hello.token.encode(), self._token.encode()):
            reason = "wrong token; the address belongs to another publisher"
        elif hello.protocol != wire.PROTOCOL:
            reason = f"it speaks refit protocol {wire.PROTOCOL}, not {hello.protocol}; install one version of Pitstop"
        else:
            channel.send(wire.Done(), deadline)
            return
        channel.send(wire.Refused(reason), deadline)
        raise RefitError(f"refused {channel.peer}: {reason}")

    def _answer(self, channel: Channel, request: wire.Message, session: dict[str, Any]) -> wire.Message | None:
        try:
            match request:
                case wire.Describe():
                    return self._offer
                case wire.Subscribe(parts):
                    self._shelf.subscribe(channel, parts)
                case wire.Lease():
                    return self._shelf.lease(channel, request)
                case wire.Renew(seconds):
                    self._shelf.renew(channel, seconds)
                case wire.Fill():
                    return self._shelf.fill(channel, request)
                case wire.Ask(payload):
                    self._shelf.region(channel).answer(payload, session)
                case wire.Vacate():
                    self._shelf.vacate(channel)
                    return None
                case wire.Release():
                    self._shelf.release(channel)
                    return None
                case wire.StageReplica():
                    return self._switchboard.stage(request)
                case _:
                    raise RefitError(f"{type(request).__name__} is not a request")
        except RefitError as error:
            return wire.Refused(str(error))
        except Exception as error:  # such as running out of memory while recutting a snapshot
            log.exception("could not answer %s", type(request).__name__)
            return wire.Refused(f"{type(error).__name__}: {error}")
        return wire.Done()

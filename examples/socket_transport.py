"""A transport of your own: on request, the owner of a region connects to the reader and sends the bytes over TCP.

PYTHONPATH=examples python -m pitstop.refit.conformance socket_transport:Sockets
"""

import json
import secrets
import socket
import threading

import torch

from pitstop.refit import RefitError
from pitstop.refit.transports import Reader, Region, Transport


class SocketRegion(Region):
    """Holds bytes, and sends the spans that a reader asks for."""

    def __init__(self, nbytes):
        self.data = torch.zeros(nbytes, dtype=torch.uint8)
        self.handle = secrets.token_bytes(8)

    def answer(self, payload, session):
        threading.Thread(target=self._send, args=json.loads(payload), daemon=True).start()

    def _send(self, host, port, spans):
        try:
            with socket.create_connection((host, port), timeout=60) as connection:
                for offset, _, nbytes in spans:
                    connection.sendall(self.data[offset : offset + nbytes].numpy())
        except OSError:
            pass  # the receiver has gone, or will time out and say so


class SocketReader(Reader):
    """Listens on a port, asks the region's owner to connect to it, and receives the spans."""

    def __init__(self, host):
        self._host = host

    def copy(self, reads, into, live, deadline):
        for read in reads:
            self._copy(read, into, deadline)

    def _copy(self, read, into, deadline):
        try:
            with socket.create_server((self._host, 0)) as listener:
                read.ask(json.dumps([*listener.getsockname(), read.spans]).encode())
                listener.settimeout(deadline.left)
                with listener.accept()[0] as connection:
                    for _, offset, nbytes in read.spans:
                        rest = memoryview(into.data[offset : offset + nbytes].numpy())
                        while rest:
                            connection.settimeout(deadline.left)
                            if not (received := connection.recv_into(rest)):
                                raise ConnectionError("it closed the connection")
                            rest = rest[received:]
        except OSError as error:
            raise RefitError(f"cannot read from {read.peer}: {error}") from error


class Sockets(Transport):
    """Moves bytes between host memories over plain TCP."""

    in_host_memory = True

    def allocate(self, nbytes, device):
        return SocketRegion(nbytes)

    def reader(self, device):
        return SocketReader(self.settings.host)

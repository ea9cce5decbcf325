"""Carries calls over HTTP between the controller and its workers, always with the run's token and never by a proxy.

Calls to Pitstop's own servers are msgpack. They also answer JSON with JSON, and errors are always JSON.
"""

import asyncio
import hmac
import logging
import os
import socket
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Mapping
from contextlib import asynccontextmanager
from typing import Any, TypeVar, get_type_hints

import aiohttp
import msgspec
from aiohttp import web

from pitstop import codec, descriptors
from pitstop.announcement import announce
from pitstop.errors import NoRouteError, PitstopError, UnreachableError, WorkerError

PROTOCOL = "2"
TOKEN_VARIABLE = "PITSTOP_TOKEN"
MAX_REQUEST_BYTES = 1 << 30
MSGPACK, JSON = "application/msgpack", "application/json"

log = logging.getLogger("pitstop")
T = TypeVar("T")
Handler = Callable[[Any], Awaitable[Any]]


class Empty(msgspec.Struct):
    """Is the body of a request or a reply that has nothing to say."""


class _Failure(msgspec.Struct):
    """Is the body of an error reply."""

    message: str


def session() -> aiohttp.ClientSession:
    descriptors.raise_limit()
    # Idle connections are dropped sooner than SGLang's server drops them, so none is reused as it closes.
    return aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=2), trust_env=False)


class Client:
    """Calls one worker's routes, and turns each failure into a WorkerError that names the worker."""

    def __init__(self, session: aiohttp.ClientSession, name: str, url: str, token: str) -> None:
        self._session, self.name, self.url = session, name, url.rstrip("/")
        self._headers = {"Authorization": f"Bearer {token}", "Pitstop-Protocol": PROTOCOL}

    async def call(self, route: str, body: Any, reply: type[T], timeout_s: float | None) -> T:
        """Calls one of Pitstop's own servers, and returns the decoded reply. A body of bytes is already encoded.

        Time spent waiting for a file descriptor does not count against `timeout_s`.
        """
        data = body if isinstance(body, bytes) else codec.encode(body)
        return await descriptors.retry_if_exhausted(lambda: self._call(route, data, MSGPACK, reply, timeout_s, "POST"))

    async def call_json(
        self, route: str, body: Any, reply: type[T], timeout_s: float | None, method: str = "POST"
    ) -> T:
        """Does as `call` does, for an engine that brings its own server."""
        data = None if body is None else codec.encode_json(body)
        return await descriptors.retry_if_exhausted(lambda: self._call(route, data, JSON, reply, timeout_s, method))

    async def _call(
        self, route: str, data: bytes | None, content_type: str, reply: type[T], timeout_s: float | None, method: str
    ) -> T:
        where, headers = f"{self.name} ({self.url}{route})", self._headers | {"Content-Type": content_type}
        try:
            async with (
                asyncio.timeout(timeout_s),
                self._session.request(
                    method, self.url + route, data=data, headers=headers, timeout=aiohttp.ClientTimeout()
                ) as response,
            ):
                content = await response.read()
        except TimeoutError:
            raise UnreachableError(f"{where} did not answer within {timeout_s:g} s") from None
        except aiohttp.ClientError as error:
            raise UnreachableError(f"cannot reach {where}: {error}") from error
        if response.status in (401, 403):
            raise WorkerError(f"{where} refused the token; set {TOKEN_VARIABLE} to the key it was started with")
        if response.status in (404, 405):
            raise NoRouteError(f"{where}: {response.status} {content[:500]!r}")
        try:
            if response.ok:
                return _decoded(content, content_type, reply)
            problem = codec.decode_json(content, _Failure).message
        except codec.MalformedError as error:
            problem = f"unexpected reply ({error})" if response.ok else f"{response.status} {content[:500]!r}"
        raise WorkerError(f"{where}: {problem}")


async def serve(
    routes: Mapping[str, Handler], host: str = "127.0.0.1", port: int = 0, beside: Iterable[web.RouteDef] = ()
) -> None:
    """Serves a worker's routes, announces the port, and answers until the process is ended."""
    async with listening(routes, os.environ[TOKEN_VARIABLE], host, port, beside=beside) as port:
        announce(host, port)
        await asyncio.Event().wait()


@asynccontextmanager
async def listening(
    routes: Mapping[str, Handler],
    token: str,
    host: str = "127.0.0.1",
    port: int = 0,
    max_bytes: int = MAX_REQUEST_BYTES,
    beside: Iterable[web.RouteDef] = (),
) -> AsyncIterator[int]:
    """Serves the routes, and gives the port. A handler's `request` annotation says what its body must be.

    The routes `beside` them speak another protocol, and check the token themselves.
    """
    expected = f"Bearer {token}".encode()

    def endpoint(handler: Handler) -> Callable[[web.Request], Awaitable[web.Response]]:
        request_type = get_type_hints(handler)["request"]

        async def answer(request: web.Request) -> web.Response:
            if not hmac.compare_digest(request.headers.get("Authorization", "").encode(errors="replace"), expected):
                return _refusal("wrong or missing token", 401)
            if request.headers.get("Pitstop-Protocol", PROTOCOL) != PROTOCOL:
                return _refusal(f"it speaks protocol {PROTOCOL}; install one version of Pitstop", 400)
            if (request.content_length or 0) > max_bytes:  # aiohttp would read that much before it refused
                return _refusal(f"a request may have at most {max_bytes:,} bytes", 413)
            try:
                body = _decoded(await request.read(), request.content_type, request_type)
            except codec.MalformedError as error:
                return _refusal(f"malformed request: {error}", 400)
            try:
                return _reply(await handler(body), request.content_type)
            except PitstopError as error:
                return _refusal(str(error), 400)
            except Exception as error:
                log.exception("%s failed", request.path)
                return _refusal(f"{type(error).__name__}: {error}", 500)

        return answer

    own = [web.post(route, endpoint(handler)) for route, handler in routes.items()]
    async with site([*own, *beside], host, port, max_bytes) as port:
        yield port


@asynccontextmanager
async def site(
    routes: Iterable[web.RouteDef], host: str, port: int, max_bytes: int = MAX_REQUEST_BYTES
) -> AsyncIterator[int]:
    """Serves aiohttp's routes, and gives the port. A handler is cancelled when its client goes away."""
    descriptors.raise_limit()
    app = web.Application(client_max_size=max_bytes)
    app.add_routes(routes)
    runner = web.AppRunner(app, access_log=None, handler_cancellation=True, shutdown_timeout=0.1)
    await runner.setup()
    try:
        listener = socket.create_server((host, port))
        await web.SockSite(runner, listener, backlog=4096).start()
        yield listener.getsockname()[1]
    finally:
        await runner.cleanup()


def _decoded(data: bytes, content_type: str, expected: type[T]) -> T:
    return codec.decode(data, expected) if content_type == MSGPACK else codec.decode_json(data, expected)


def _reply(body: Any, content_type: str) -> web.Response:
    if content_type == MSGPACK:
        return web.Response(body=codec.encode(body), content_type=MSGPACK)
    return web.Response(body=codec.encode_json(body), content_type=JSON)


def _refusal(message: str, status: int) -> web.Response:
    return web.Response(body=codec.encode_json(_Failure(message)), status=status, content_type=JSON)

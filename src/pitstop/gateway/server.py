"""Serves the APIs over HTTP. A request's key picks its handler, and a reply is sent once it is whole."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from datetime import UTC, datetime

import msgspec
from aiohttp import web

from pitstop import rpc
from pitstop.gateway.apis.chat_completions import ChatCompletion
from pitstop.gateway.apis.exchange import (
    Exchange,
    NotFoundError,
    TooLargeError,
    anthropic_error,
    openai_error,
    status_of,
)
from pitstop.gateway.apis.messages import Messages, TokenCount
from pitstop.gateway.apis.reading import Json, json_object
from pitstop.gateway.apis.responses import Response
from pitstop.gateway.apis.stored_responses import ResponseStores
from pitstop.gateway.calls import BadRequestError, CallError, Handler, Handlers, Result, UnknownKeyError

MAX_BYTES = 32 << 20  # of a request's body, which has all the images of its conversation
KEEP_ALIVE_S = 15.0

_STREAM_HEADERS = {"Content-Type": "text/event-stream", "Cache-Control": "no-cache"}
_JSON_HEADERS = {"Content-Type": rpc.JSON}

log = logging.getLogger("pitstop")


@asynccontextmanager
async def serving(handlers: Handlers, model: str) -> AsyncIterator[str]:
    """Serves on a free port of the loopback interface, and gives the URL, without /v1."""
    async with rpc.site(routes(handlers, model), "127.0.0.1", 0) as port:
        yield f"http://127.0.0.1:{port}"


def routes(handlers: Handlers, model: str) -> list[web.RouteDef]:
    """Returns the routes under /v1. `model` is the name in their replies; a request may give any."""
    return [web.route("*", "/v1/{path:.*}", _Gateway(handlers, model).answer)]


class _Gateway:
    def __init__(self, handlers: Handlers, model: str) -> None:
        self._handlers, self._model, self._started = handlers, model, int(time.time())
        stores = ResponseStores(self._is_open)
        self._apis: dict[str, Callable[[Json, str], Exchange]] = {
            "chat/completions": lambda body, key: ChatCompletion(body, model),
            "responses": lambda body, key: Response(body, model, stores.of(key)),
            "messages": lambda body, key: Messages(body, model),
            "messages/count_tokens": lambda body, key: TokenCount(body, model),
        }

    async def answer(self, request: web.Request) -> web.StreamResponse:
        path = request.match_info["path"].removeprefix("v1/")  # Anthropic's clients add a /v1 of their own
        try:
            key, handler = self._opened_by(request)
            if request.method == "GET" and path.partition("/")[0] == "models":
                return _json(self._models() if path == "models" else self._description())
            if request.method != "POST" or path not in self._apis:
                known = ", ".join(f"/v1/{each}" for each in self._apis)
                raise NotFoundError(f"there is no {request.method} {request.path!a:.100}; POST to one of {known}")
            exchange = self._apis[path](json_object(await _body(request), "the request"), key)
            return await _respond(request, exchange, handler(exchange.call))
        except Exception as raised:
            error = _as_call_error(raised)
            anthropic = path.startswith("messages") or "anthropic-version" in request.headers
            return _json(anthropic_error(error) if anthropic else openai_error(error), status_of(error))

    def _opened_by(self, request: web.Request) -> tuple[str, Handler]:
        """Returns the request's key and its handler. Anthropic's clients may send another key beside the right one."""
        key, bearer = request.headers.get("x-api-key"), request.headers.get("Authorization", "").partition(" ")[2]
        if not key or (bearer and not self._is_open(key)):
            key = bearer
        return key, self._handlers(key)

    def _is_open(self, key: str) -> bool:
        try:
            self._handlers(key)
        except UnknownKeyError:
            return False
        return True

    def _description(self) -> Json:
        """Describes the model with the fields of both vendors."""
        openai = {"object": "model", "created": self._started, "owned_by": "pitstop"}
        created_at = datetime.fromtimestamp(self._started, UTC)
        anthropic = {"type": "model", "created_at": created_at, "display_name": self._model, "lifecycle": "active"}
        return {"id": self._model} | openai | anthropic

    def _models(self) -> Json:
        page = {"has_more": False, "first_id": self._model, "last_id": self._model}
        return {"object": "list", "data": [self._description()], **page}


async def _body(request: web.Request) -> bytes:
    """Reads the body, and stops as soon as it is known to be too large."""
    body = bytearray()
    try:
        while max(len(body), request.content_length or 0) <= MAX_BYTES:
            if not (chunk := await request.content.readany()):
                return bytes(body)
            body += chunk
    except (web.RequestPayloadError, ConnectionError) as error:
        raise BadRequestError(f"the request's body cannot be read: {error!a:.200}") from None
    raise TooLargeError(f"a request may have at most {MAX_BYTES:,} bytes")


async def _respond(request: web.Request, exchange: Exchange, answering: Awaitable[Result]) -> web.StreamResponse:
    """Waits a while before it sends the status, so that a call that is refused gets its own, in a stream too.

    aiohttp cancels this when the client goes away, and the call is then given up.
    """
    result = asyncio.ensure_future(answering)
    headers = _STREAM_HEADERS if exchange.stream else _JSON_HEADERS
    try:
        await asyncio.wait([result], timeout=KEEP_ALIVE_S)
        if result.done():
            return web.Response(body=_encoded(exchange, result.result()), headers=headers)
        response = web.StreamResponse(headers=headers)
        try:
            await _respond_late(request, response, exchange, result)
        except ConnectionError:
            log.debug("a client went away before its reply")
        return response
    finally:
        result.cancel()


async def _respond_late(
    request: web.Request, response: web.StreamResponse, exchange: Exchange, result: asyncio.Future[Result]
) -> None:
    """Sends bytes that mean nothing until the result is there, so that the client does not time out and call again."""
    await response.prepare(request)
    while not result.done():
        await response.write(b": keep-alive\n\n" if exchange.stream else b"\n")
        await asyncio.wait([result], timeout=KEEP_ALIVE_S)
    try:
        rest = _encoded(exchange, result.result())
    except Exception as raised:
        error = _as_call_error(raised)
        if not exchange.stream:  # the status is sent, so only a broken connection tells the client to call again
            request.protocol.force_close()
            return
        rest = exchange.failure(error)
    await response.write_eof(rest)


def _encoded(exchange: Exchange, result: Result) -> bytes:
    reply = exchange.reply(result)
    return b"".join(exchange.events(reply)) if exchange.stream else msgspec.json.encode(reply)


def _as_call_error(error: Exception) -> CallError:
    if isinstance(error, CallError):
        return error
    log.error("the gateway failed to answer a call", exc_info=error)
    return CallError(f"{type(error).__name__}: {error}")


def _json(body: Json, status: int = 200) -> web.Response:
    return web.Response(body=msgspec.json.encode(body), status=status, headers=_JSON_HEADERS)

"""Turns bad requests away, as middleware, before vLLM sees them."""

import hmac
import json
import os
from contextlib import suppress
from typing import Any

from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from pitstop.engines.common.limits import check_sampling, check_some_token_is_left
from pitstop.rpc import TOKEN_VARIABLE


class TokenGuard:
    """Asks for the run's token. vLLM's `--api-key` leaves open the routes that change weights."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app
        self._expected = f"Bearer {os.environ[TOKEN_VARIABLE]}".encode()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        answer = self._app
        if scope["type"] != "lifespan" and scope["path"] != "/health":
            given = dict(scope["headers"]).get(b"authorization", b"")
            if not hmac.compare_digest(given, self._expected):
                answer = JSONResponse({"message": "wrong or missing token"}, 401)
        await answer(scope, receive, send)


class SamplingGuard:
    """Answers 400 to sampling settings that leave no distribution to sample from."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope.get("method") != "POST":
            await self._app(scope, receive, send)
            return
        try:
            body = await Request(scope, receive).body()
        except ClientDisconnect:
            return
        unread: list[Message] = [{"type": "http.request", "body": body, "more_body": False}]

        async def replay() -> Message:
            return unread.pop() if unread else await receive()

        answer = self._app
        try:
            _check(body, scope["app"].state.engine_client.model_config)
        except ValueError as error:
            answer = JSONResponse({"error": {"message": str(error), "type": "BadRequestError", "code": 400}}, 400)
        await answer(scope, replay, send)


def _check(body: bytes, model: Any) -> None:
    request = None
    with suppress(ValueError, RecursionError):  # vLLM says what is wrong with it, or it is an upload
        request = json.loads(body)
    if isinstance(request, dict):
        ends = getattr(model.hf_text_config, "eos_token_id", [])
        for settings in (request, request.get("sampling_params")):
            if isinstance(settings, dict):
                check_sampling(settings)
                check_some_token_is_left(settings, model.get_vocab_size(), ends if isinstance(ends, list) else [ends])

"""Answers `pitstop verify`: by a route of vLLM's API server, which is middleware, and in each worker."""

import asyncio
from typing import Any

import msgspec
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.types import ASGIApp, Receive, Scope, Send
from vllm.config import set_current_vllm_config

from pitstop.engines.common.inspector import RecentPrompts
from pitstop.engines.vllm.data_parallel import on_cores, on_workers
from pitstop.inspection import Inspect, Inspection, RankReading


class InspectionRoute:
    """Answers `/pitstop/inspect` without a pause: the workers take the call between two of their steps."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app
        self._awake = asyncio.Lock()  # reading weights that `/sleep` has unmapped would end the worker
        self._prompts: RecentPrompts | None = None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope.get("method") != "POST":
            await self._app(scope, receive, send)
            return
        state = scope["app"].state
        prompts = self._prompts = self._prompts or _remembering(state.engine_client.output_processor)
        if scope["path"] == "/pitstop/inspect":
            body = await Request(scope, receive).body()
            async with self._awake:
                answer = await _answer(state, body, prompts)
            await answer(scope, receive, send)
        elif scope["path"] == "/sleep":
            async with self._awake:
                await self._app(scope, receive, send)
        else:
            await self._app(scope, receive, send)


def _remembering(processor: Any) -> RecentPrompts:
    prompts, add = RecentPrompts(), processor.add_request

    def add_request(request: Any, *arguments: Any, **options: Any) -> Any:
        params = request.sampling_params
        if request.prompt_token_ids and params and params.prompt_logprobs is None and not request.mm_features:
            prompts.add(request.prompt_token_ids)
        return add(request, *arguments, **options)

    processor.add_request = add_request
    return prompts


async def _answer(state: Any, body: bytes, prompts: RecentPrompts) -> Response:
    try:
        msgspec.json.decode(body, type=Inspect)
    except msgspec.DecodeError as error:
        return JSONResponse({"message": f"malformed request: {error}"}, 400)
    engine, inspection = state.engine_client, Inspection()
    if not any(await on_cores(engine, "is_sleeping")):  # a pause counts as sleep
        readings = await on_workers(engine, "pitstop_inspect", body.decode())
        if all(readings):
            ranks = [msgspec.json.decode(reading, type=RankReading) for reading in readings]
            tokenizer = engine.renderer.tokenizer
            template = state.serving_tokenization.chat_template or getattr(tokenizer, "chat_template", None)
            template = template if isinstance(template, str) else None
            inspection = Inspection(ranks, prompts.some(), tokenizer is not None, template)
    return Response(msgspec.json.encode(inspection), media_type="application/json")


def read_worker(worker: Any, request: str) -> str | None:
    """Returns the JSON of a worker's RankReading, or None while its weights are not whole."""
    backend = worker.weight_transfer_engine
    if backend.refit_worker.torn or worker._weight_update_active:
        return None
    with set_current_vllm_config(worker.vllm_config):  # some loaders read it
        return msgspec.json.encode(backend.inspector().read(msgspec.json.decode(request, type=Inspect))).decode()

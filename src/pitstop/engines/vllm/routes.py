"""A middleware that adds Pitstop's routes to vLLM's API server, and keeps weights that are not whole from resuming."""

import asyncio
from typing import Any

import msgspec
from starlette.requests import Request
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from pitstop.errors import WorkerError
from pitstop.protocols import EngineInfo

_STEPS = {f"/pitstop/{step}": step for step in ("attach", "commit", "release", "restore")}
_RESUMING = ("/resume", "/wake_up")
_INFO = "/pitstop/info"


class Routes:
    def __init__(self, app: ASGIApp) -> None:
        self._app = app
        self._turn = asyncio.Lock()  # so that nothing resumes between a write and its version

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope.get("method") != "POST" or scope["path"] not in (*_STEPS, *_RESUMING, _INFO):
            await self._app(scope, receive, send)
            return
        async with self._turn:
            try:
                answer = await self._answer(scope["path"], Request(scope, receive))
            except (WorkerError, msgspec.DecodeError) as error:
                answer = JSONResponse({"message": str(error)}, 400)
            await answer(scope, receive, send)

    async def _answer(self, path: str, request: Request) -> ASGIApp:
        engine = request.app.state.engine_client
        if path == _INFO:
            return JSONResponse(msgspec.to_builtins(_info(engine.vllm_config)))
        if path in _RESUMING:
            await _on_workers(engine, "check_whole", {})
            return self._app

        step, body = _STEPS[path], msgspec.json.decode(await request.body(), type=dict[str, Any])
        if not await engine.is_paused():
            raise WorkerError(f"pause before {step}")
        # First, so that a failure leaves the old version serving. Nothing refills the cache during the pause.
        if step == "commit" and not await engine.reset_prefix_cache(reset_running_requests=True, reset_connector=True):
            raise WorkerError("vLLM could not drop its prefix cache")
        await _on_workers(engine, step, body)
        if step == "commit":
            await engine.update_weight_version(str(body["version"]))
        return JSONResponse({})


def _info(config: Any) -> EngineInfo:
    parallel = config.parallel_config
    if parallel.world_size_across_dp != parallel.tensor_parallel_size:
        raise WorkerError("it uses more than tensor parallelism; run several TP servers instead")
    return EngineInfo(parallel.tensor_parallel_size, str(config.model_config.dtype).removeprefix("torch."))


async def _on_workers(engine: Any, step: str, body: dict[str, Any]) -> None:
    problems = await engine.collective_rpc("pitstop", args=(step, body))
    if distinct := dict.fromkeys(filter(None, problems)):
        raise WorkerError("; ".join(distinct))

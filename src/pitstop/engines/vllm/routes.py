"""Adds Pitstop's routes to vLLM's API server, as middleware."""

import asyncio
from collections.abc import Iterable
from typing import Any

import msgspec
from starlette.requests import Request
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from pitstop.engines.common.quantization import quantization_of
from pitstop.engines.common.served_model import served_config
from pitstop.engines.vllm.data_parallel import core_count, on_cores, on_workers
from pitstop.errors import WorkerError
from pitstop.messages import EngineStatus
from pitstop.refit.layout.shards import dtype_name

_STEPS = {f"/pitstop/{step}": step for step in ("attach", "commit", "release", "restore")}
_RESUMING = ("/resume", "/wake_up")
_INFO = "/pitstop/info"


class RefitRoutes:
    """Passes each step of a refit to the engine cores, and keeps them from resuming while the weights are not whole."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app
        self._lock = asyncio.Lock()  # so that no step falls between a check of the weights and a resume
        self._outputs: _OutputCounter | None = None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope.get("method") != "POST" or scope["path"] not in (*_STEPS, *_RESUMING, _INFO):
            await self._app(scope, receive, send)
            return
        async with self._lock:
            try:
                answer = await self._answer(scope["path"], Request(scope, receive))
            except (WorkerError, msgspec.DecodeError) as error:
                answer = JSONResponse({"message": str(error)}, 400)
            await answer(scope, receive, send)

    async def _answer(self, path: str, request: Request) -> ASGIApp:
        engine = request.app.state.engine_client
        if path == _INFO:
            await engine.collective_rpc("check_health")  # the workers take it between two of their steps
            self._outputs = self._outputs or _OutputCounter(engine.output_processor)
            return JSONResponse(msgspec.to_builtins(_status(engine.vllm_config, self._outputs.count)))
        if path in _RESUMING:
            _check(await on_workers(engine, "pitstop", "check_whole", {}))
            return self._app

        body = msgspec.json.decode(await request.body(), type=dict[str, Any])
        if core_count() > 1:
            await on_cores(engine, "pitstop_halt")
        _check(await engine.engine_core.call_utility_async("pitstop", _STEPS[path], body))
        return JSONResponse({})


class _OutputCounter:
    """Counts the engine's outputs, of which a request has one for each token. vLLM's own statistics can be off."""

    def __init__(self, processor: Any) -> None:
        self.count = 0
        self._process, processor.process_outputs = processor.process_outputs, self._counting

    def _counting(self, outputs: list[Any], *arguments: Any, **options: Any) -> Any:
        self.count += len(outputs)
        return self._process(outputs, *arguments, **options)


def _status(config: Any, progress: int) -> EngineStatus:
    parallel = config.parallel_config
    if parallel.world_size_across_dp != parallel.tensor_parallel_size * core_count():
        raise WorkerError("it uses a kind of parallelism other than engine.tp, engine.dp and engine.ep")
    model = config.model_config
    served = served_config(model.model, model.revision, model.hf_overrides)
    dtype = dtype_name(model.dtype)
    return EngineStatus(parallel.world_size_across_dp, dtype, served, quantization_of(served), progress=progress)


def _check(problems: Iterable[str | None]) -> None:
    if found := dict.fromkeys(filter(None, problems)):
        raise WorkerError("; ".join(found))

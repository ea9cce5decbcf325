"""Adds Pitstop's routes to vLLM's API server, as middleware."""

import asyncio
from typing import Any

import msgspec
from starlette.requests import Request
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from pitstop.engines.common.served_model import served_config
from pitstop.errors import WorkerError
from pitstop.protocols import EngineStatus

_STEPS = {f"/pitstop/{step}": step for step in ("attach", "commit", "release", "restore")}
_RESUMING = ("/resume", "/wake_up")
_INFO = "/pitstop/info"


class RefitRoutes:
    """Pauses the engine around each step of a refit, and keeps it from resuming while its weights are not whole."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app
        self._lock = asyncio.Lock()  # so that nothing resumes between a write and its version
        self._must_resume = False  # the engine is paused by these routes, and not by its owner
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
            await _on_workers(engine, "check_whole", {})
            return self._app

        step, body = _STEPS[path], msgspec.json.decode(await request.body(), type=dict[str, Any])
        self._must_resume |= not await engine.is_paused()
        # The other modes turn new requests away. The client's own method would also sleep for 20 ms.
        await engine.engine_core.pause_generation_async(mode="keep", clear_cache=True)
        try:
            await _run_step(step, body, engine)
        except WorkerError:  # after any other error the weights and their version may not match
            await self._resume(engine, check=True)
            raise
        await self._resume(engine, check=step != "commit")
        return JSONResponse({})

    async def _resume(self, engine: Any, check: bool) -> None:
        if self._must_resume and not (check and await _problems(engine, "check_whole", {})):
            self._must_resume = False
            await engine.resume_generation()


class _OutputCounter:
    """Counts the engine's outputs, of which a request has one for each token. vLLM's own statistics can be off."""

    def __init__(self, processor: Any) -> None:
        self.count = 0
        self._process, processor.process_outputs = processor.process_outputs, self._counting

    def _counting(self, outputs: list[Any], *arguments: Any, **options: Any) -> Any:
        self.count += len(outputs)
        return self._process(outputs, *arguments, **options)


async def _run_step(step: str, body: dict[str, Any], engine: Any) -> None:
    if step == "commit":
        # First, so that a failure leaves the old version serving. Nothing refills the cache during the pause.
        await engine.renderer.clear_mm_cache_async()
        if not await engine.reset_prefix_cache(reset_running_requests=True, reset_connector=True):
            raise WorkerError("vLLM could not drop its prefix cache")
    await _on_workers(engine, step, body)
    if step == "commit":
        await engine.update_weight_version(str(body["version"]))


def _status(config: Any, progress: int) -> EngineStatus:
    parallel = config.parallel_config
    if parallel.world_size_across_dp != parallel.tensor_parallel_size:
        raise WorkerError("it uses more than tensor parallelism; run several TP servers instead")
    model = config.model_config
    served = served_config(model.model, model.revision, model.hf_overrides)
    return EngineStatus(
        parallel.tensor_parallel_size, str(model.dtype).removeprefix("torch."), config=served, progress=progress
    )


async def _on_workers(engine: Any, step: str, body: dict[str, Any]) -> None:
    if problems := await _problems(engine, step, body):
        raise WorkerError("; ".join(problems))


async def _problems(engine: Any, step: str, body: dict[str, Any]) -> list[str]:
    return list(dict.fromkeys(filter(None, await engine.collective_rpc("pitstop", args=(step, body)))))

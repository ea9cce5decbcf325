"""Serves an engine over HTTP. One thread touches the model, so a commit can only fall between two tokens."""

import asyncio
import functools
import os
from collections.abc import Callable, MutableMapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import msgspec
import numpy as np
import torch
from aiohttp import web

from pitstop import rpc
from pitstop.concurrency import first, together
from pitstop.engines.common.images import NO_TOWER, checked_pixels
from pitstop.engines.common.inspector import RecentPrompts
from pitstop.engines.common.stopping import stop_strings_for
from pitstop.engines.serving.args import Args
from pitstop.engines.serving.model import Runner, ServedWeights, check_tokens
from pitstop.engines.serving.sampling import check_temperature
from pitstop.engines.serving.scheduler import Scheduler, Sequence
from pitstop.engines.serving.scoring import score
from pitstop.errors import InputError
from pitstop.gateway import server as gateway
from pitstop.gateway.served_chat import ServedChat
from pitstop.images import Image
from pitstop.inspection import PROMPT_TOKENS, Inspect, Inspection
from pitstop.messages import Attach, Commit, EngineInfo, EngineSpec, EngineStatus, GenerateRequest, ScoreRequest
from pitstop.models.huggingface import inspect_model
from pitstop.models.image_processor import Pixels
from pitstop.rpc import Empty
from pitstop.trajectory import Sample

T = TypeVar("T")
_QUIET_S, _MAX_WAITS = 0.01, 10


class EngineServer:
    """Answers the controller's calls, and steps the scheduler while there is work.

    While the weights are not whole, generation and scoring wait; the next commit wakes them.
    """

    def __init__(
        self,
        runner: Runner,
        weights: ServedWeights,
        info: EngineInfo,
        args: Args,
        tokenizer: str,
        pixels: MutableMapping[int, Pixels] | None = None,
    ) -> None:
        """A runner that reads images looks their keys up in `pixels`, which holds them weakly."""
        self._pixels = pixels
        self._runner, self._weights, self._info, self._args = runner, weights, info, args
        self._tokenizer = tokenizer  # its folder or hub name
        self._scheduler = Scheduler(runner, args)
        self._thread = ThreadPoolExecutor(1, initializer=_use_device, initargs=(runner.device,))
        self._replies: dict[Sequence, asyncio.Future[Sample]] = {}
        self._prompts = RecentPrompts()
        self._wake = asyncio.Event()
        self._next_commit = asyncio.Event()
        self._progress = asyncio.Event()
        self._done = 0  # the tokens of requests that have ended, and the passes that have scored

    async def run(self, spec: EngineSpec) -> None:
        self._loop = asyncio.get_running_loop()
        routes = (self.info, self.generate, self.score, self.attach, self.commit, self.release, self.restore)
        own: dict[str, rpc.Handler] = {f"/{route.__name__}": route for route in (*routes, self.inspect)}
        serving = rpc.serve(own, spec.host, spec.port, beside=self._chat_routes(spec) if spec.text else ())
        await together([self._step_forever(), serving])

    async def info(self, request: Empty) -> EngineStatus:
        """Answers when the model's thread finishes something, so a queue passes for health and a hang does not."""
        self._progress.clear()
        await first([self._progress.wait(), self._on_thread(lambda: None)])
        progress = self._done + sum(len(sequence.tokens) for sequence in self._replies)
        return EngineStatus(**msgspec.structs.asdict(self._info), progress=progress)

    async def generate(self, request: GenerateRequest) -> list[Sample]:
        check_temperature(request.params.temperature)
        check_tokens(self._runner, max(request.params.stop_tokens, default=0), 0, "stop_tokens")
        pixels = await self._shown([request.prompt], request.images)
        sequences = self._scheduler.add(request, stop_strings_for(request.params.stop, self._tokenizer), pixels)
        self._prompts.add(request.prompt[:PROMPT_TOKENS].tolist())
        replies = {sequence: self._loop.create_future() for sequence in sequences}
        self._replies |= replies
        self._wake.set()
        try:
            return await asyncio.gather(*replies.values())
        finally:
            for sequence in sequences:
                sequence.cancelled = True
                self._done += len(sequence.tokens)
                del self._replies[sequence]

    async def score(self, request: ScoreRequest) -> list[np.ndarray]:
        _held = await self._shown([np.append(request.prompt, each) for each in request.continuations], request.images)
        while True:
            next_commit = self._next_commit
            if (scores := await self._on_thread(self._score, request)) is not None:
                return scores
            await next_commit.wait()

    async def attach(self, request: Attach) -> Empty:
        await self._on_thread(self._weights.attach, request.address, request.replica, request.timeout_s)
        return Empty()

    async def commit(self, request: Commit) -> Empty:
        await self._on_thread(self._commit, request)
        return Empty()

    async def inspect(self, request: Inspect) -> Inspection:
        ranks = await self._on_thread(lambda: self._weights.inspect(request) if self._weights.whole else [])
        return Inspection(ranks, self._prompts.some())

    async def release(self, request: Empty) -> Empty:
        await self._on_thread(self._release)
        return Empty()

    async def restore(self, request: Empty) -> Empty:
        await self._on_thread(self._weights.restore)
        return Empty()

    async def _shown(self, contexts: list[np.ndarray], images: list[Image]) -> tuple[Pixels, ...]:
        """Lets the runner read the images for as long as the result is held."""
        if not images:
            return ()
        if self._pixels is None:
            raise InputError(NO_TOWER)
        found = await checked_pixels(self._tokenizer, contexts, images)
        return tuple(self._pixels.setdefault(image.key, each) for image, each in zip(images, found, strict=True))

    def _chat_routes(self, spec: EngineSpec) -> list[web.RouteDef]:
        chat = ServedChat(inspect_model(spec.model), self.generate, os.environ[rpc.TOKEN_VARIABLE])
        return gateway.routes(chat.handler, spec.name or spec.model)

    def _commit(self, commit: Commit) -> None:
        if commit.keep:
            self._scheduler.forget_prefixes()
        else:
            self._scheduler.retract()
        self._weights.commit(commit.version)
        self._scheduler.version = commit.version
        self._loop.call_soon_threadsafe(self._resume)  # from here, because the caller may have gone

    def _resume(self) -> None:
        self._wake.set()
        self._next_commit.set()
        self._next_commit = asyncio.Event()

    def _release(self) -> None:
        self._scheduler.retract()
        self._weights.release()

    def _score(self, request: ScoreRequest) -> list[np.ndarray] | None:
        if not self._weights.whole:
            return None
        on_pass = functools.partial(self._loop.call_soon_threadsafe, self._scored_a_part)
        return score(self._runner, request, self._args.max_prefill_tokens, on_pass)

    def _scored_a_part(self) -> None:
        self._done += 1
        self._progress.set()

    def _step(self) -> list[Sequence] | None:
        return self._scheduler.step() if self._weights.whole else None

    async def _step_forever(self) -> None:
        """Steps while there is work. A failed step leaves the caches in an unknown state, and so ends the server."""
        while True:
            await self._wake.wait()
            await self._gather()
            while self._scheduler.busy and (ended := await self._on_thread(self._step)) is not None:
                for sequence in ended:
                    if (reply := self._replies.get(sequence)) and not reply.done():
                        reply.set_result(sequence.sample)

    async def _gather(self) -> None:
        """Waits for a pause in the requests, so that those sent together start as one batch, the same in every run."""
        for _ in range(_MAX_WAITS):
            self._wake.clear()
            await asyncio.sleep(_QUIET_S)
            if not self._wake.is_set():
                return

    async def _on_thread(self, function: Callable[..., T], *arguments: Any) -> T:
        result = await self._loop.run_in_executor(self._thread, function, *arguments)
        self._progress.set()
        return result


def _use_device(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.set_device(device)

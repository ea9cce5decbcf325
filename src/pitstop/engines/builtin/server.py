"""The built-in engine's HTTP server. One thread touches the model, so a commit can only fall between two tokens."""

import asyncio
import logging
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import torch

from pitstop import rpc
from pitstop.engines.builtin.adapter import Args, Attach, Commit
from pitstop.engines.builtin.scheduler import Scheduler, Sequence
from pitstop.errors import WorkerError
from pitstop.models import load_model
from pitstop.protocols import EngineInfo, EngineSpec, GenerateRequest, Sample
from pitstop.refit.follower import Follower
from pitstop.rpc import Empty

T = TypeVar("T")


class Server:
    def __init__(self, model: Any, args: Args) -> None:
        self._model = model
        self._scheduler = Scheduler(model, args)
        self._follower = Follower()
        self._thread = ThreadPoolExecutor(1, initializer=_use_device, initargs=(model.device,))
        self._replies: dict[Sequence, asyncio.Future[Sample]] = {}
        self._wake = asyncio.Event()
        self._paused = False

    async def run(self, host: str, port: int) -> None:
        routes = (self.info, self.generate, self.attach, self.pause, self.commit, self.resume)
        serving = rpc.serve({f"/{route.__name__}": route for route in routes}, host, port)
        await rpc.together([self._step_forever(), serving])

    async def info(self, request: Empty) -> EngineInfo:
        return EngineInfo(ranks=1, dtype=str(self._model.dtype).removeprefix("torch."))

    async def generate(self, request: GenerateRequest) -> list[Sample]:
        sequences = self._scheduler.add(request)
        replies = {sequence: asyncio.get_running_loop().create_future() for sequence in sequences}
        self._replies |= replies
        self._wake.set()
        try:
            return await asyncio.gather(*replies.values())
        finally:
            for sequence in sequences:
                sequence.cancelled = True
                del self._replies[sequence]

    async def attach(self, request: Attach) -> Empty:
        await self._on_thread(
            self._follower.attach, self._model, None, request.address, request.replica, request.timeout_s
        )
        return Empty()

    async def pause(self, request: Empty) -> Empty:
        self._paused = True
        await self._on_thread(self._scheduler.retract)
        return Empty()

    async def commit(self, request: Commit) -> Empty:
        if not self._paused:
            raise WorkerError("pause before a commit")
        await self._on_thread(self._commit, request.version)
        return Empty()

    async def resume(self, request: Empty) -> Empty:
        if await self._on_thread(lambda: self._follower.torn):
            raise WorkerError("the weights are partly written; the replica stays paused until a commit succeeds")
        self._paused = False
        self._wake.set()
        return Empty()

    def _commit(self, version: int) -> None:
        self._follower.commit(version)
        self._scheduler.version = version

    async def _step_forever(self) -> None:
        """A step that fails ends the server: its caches are in an unknown state, and the launcher reports the log."""
        while True:
            await self._wake.wait()
            self._wake.clear()
            while self._scheduler.busy and not self._paused:
                for sequence in await self._on_thread(self._scheduler.step):
                    if (reply := self._replies.get(sequence)) and not reply.done():
                        reply.set_result(sequence.sample)

    async def _on_thread(self, function: Callable[..., T], *arguments: Any) -> T:
        return await asyncio.get_running_loop().run_in_executor(self._thread, function, *arguments)


def _use_device(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.set_device(device)


def main() -> None:
    logging.basicConfig(level=logging.INFO)
    spec = EngineSpec.model_validate_json(sys.argv[1])
    device = torch.device("cuda", spec.gpus[0]) if spec.gpus else torch.device("cpu")
    _use_device(device)
    # cuDNN's attention plans again for every new length, and decoding meets one at each step.
    torch.backends.cuda.enable_cudnn_sdp(False)
    model = load_model(spec.model, spec.dtype).to(device).requires_grad_(False)
    asyncio.run(Server(model, Args.model_validate(spec.args)).run(spec.host, spec.port))


if __name__ == "__main__":
    main()

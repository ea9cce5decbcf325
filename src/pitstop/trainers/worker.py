"""One trainer rank: the part that is the same for every backend."""

import asyncio
import logging
import math
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from typing import Any, Protocol, TypeVar

import torch
import torch.distributed as dist

from pitstop import rpc
from pitstop.algorithms.losses import policy_loss
from pitstop.errors import WorkerError
from pitstop.protocols import Gap, TrainerSpec
from pitstop.refit import Publisher
from pitstop.refit.weights import Weights
from pitstop.rpc import Empty
from pitstop.trainers.messages import Accumulate, Publish, Save, Update
from pitstop.trainers.micro_batch import MicroBatch

T = TypeVar("T")
Loss = Callable[[MicroBatch, torch.Tensor], torch.Tensor]


class Learner(Protocol):
    """What a backend supplies. Every method is a collective."""

    weights: Weights

    def __init__(self, spec: TrainerSpec, device: torch.device) -> None: ...

    def accumulate(self, micro_batches: Sequence[MicroBatch], loss: Loss) -> None:
        """Adds the gradient of the sum, over all ranks' micro-batches, of `loss(micro_batch, logprobs)`."""

    def update(self, lr: float) -> float: ...

    def save(self, folder: str) -> None: ...

    def offload(self) -> None:
        """Moves parameters and optimizer state to host memory. `weights` must still give their values."""

    def onload(self) -> None: ...


class Worker:
    def __init__(self, learner: type[Learner], spec: TrainerSpec) -> None:
        self._device = torch.device("cpu") if spec.gpu is None else torch.device("cuda", spec.gpu)
        # The work runs on one thread beside the server's, which stays free to answer.
        self._thread = ThreadPoolExecutor(1)
        self._config, self._offloaded = spec.config, False
        self._learner, self._publisher = self._thread.submit(self._build, learner, spec).result()
        self._thread.submit(self._make_room).result()

    async def address(self, request: Empty) -> str:
        return self._publisher.address

    async def accumulate(self, request: Accumulate) -> Gap:
        await self._on_thread(self._onload)
        return await self._on_thread(self._accumulate, request)

    async def update(self, request: Update) -> float:
        norm = await self._on_thread(self._learner.update, request.lr)
        if not math.isfinite(norm):
            raise WorkerError(f"the gradient's norm is {norm}; try a lower trainer.lr")
        return norm

    async def publish(self, request: Publish) -> Empty:
        await self._on_thread(self._publisher.publish, request.version)
        await self._on_thread(self._make_room)
        return Empty()

    async def save(self, request: Save) -> Empty:
        await self._on_thread(self._onload)
        await self._on_thread(self._learner.save, request.folder)
        return Empty()

    def _build(self, learner: type[Learner], spec: TrainerSpec) -> tuple[Learner, Publisher]:
        config = spec.config
        if spec.gpu is not None:
            torch.cuda.set_device(self._device)
            torch.backends.cuda.enable_cudnn_sdp(False)  # it plans again for every new sequence length
        torch.manual_seed(config.seed)
        dist.init_process_group(
            "gloo" if spec.gpu is None else "nccl",
            init_method=spec.rendezvous,
            rank=spec.rank,
            world_size=config.trainer.ranks,
            timeout=timedelta(seconds=config.trainer.timeout_s),
        )
        built = learner(spec, self._device)
        options = config.refit.model_dump(exclude={"timeout_s"})
        return built, Publisher(built.weights, dtype=getattr(torch, config.dtype), host=spec.host, **options)

    def _make_room(self) -> None:
        """Until the next batch, the GPU is for whichever engines share it."""
        if self._config.trainer.offload and not self._offloaded:
            self._learner.offload()
            self._offloaded = True
        if self._config.trainer.offload or self._config.cluster.colocate:
            torch.cuda.empty_cache()

    def _onload(self) -> None:
        if self._offloaded:
            self._learner.onload()
            self._offloaded = False

    def _accumulate(self, request: Accumulate) -> Gap:
        differences = [torch.zeros(0, device=self._device)]

        def loss(batch: MicroBatch, logprobs: torch.Tensor) -> torch.Tensor:
            differences.append((logprobs.detach() - batch.sampling_logprobs)[batch.versions == request.version].abs())
            return policy_loss(logprobs, batch.advantages, request.batch_tokens)

        self._learner.accumulate([MicroBatch.of(examples, self._device) for examples in request.micro_batches], loss)
        gaps = torch.cat(differences)
        if not gaps.isfinite().all():
            raise WorkerError("the trainer's logprobs are not finite; try a lower trainer.lr")
        return Gap(len(gaps), gaps.sum().item(), gaps.max().item()) if len(gaps) else Gap()

    async def _on_thread(self, function: Callable[..., T], *arguments: Any) -> T:
        return await asyncio.get_running_loop().run_in_executor(self._thread, function, *arguments)


def main(learner: type[Learner]) -> None:
    logging.basicConfig(level=logging.INFO)
    worker = Worker(learner, TrainerSpec.model_validate_json(sys.argv[1]))
    routes = (worker.address, worker.accumulate, worker.update, worker.publish, worker.save)
    asyncio.run(rpc.serve({f"/{route.__name__}": route for route in routes}))

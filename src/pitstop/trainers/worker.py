"""Runs one trainer rank. This part is the same for every backend."""

import asyncio
import functools
import logging
import signal
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from pathlib import Path
from typing import Any, Protocol, TypeVar, cast

import torch
import torch.distributed as dist

from pitstop import rpc
from pitstop.algorithms.objective import Objective
from pitstop.algorithms.registry import roles_of
from pitstop.errors import InputError, WorkerError
from pitstop.protocols import Example, Role, TrainerSpec, Trajectory
from pitstop.refit import Publisher
from pitstop.refit.model.inventory import Weights
from pitstop.rpc import Empty
from pitstop.trainers.checkpoint import Checkpointer, Stateful
from pitstop.trainers.heartbeat import Heartbeat
from pitstop.trainers.messages import Folder, Forward, ForwardBackward, Info, OptimStep, Publish
from pitstop.trainers.micro_batch import MicroBatch

T = TypeVar("T")
Loss = Callable[[torch.Tensor], torch.Tensor]


class Learner(Stateful, Protocol):
    """Trains one model in one role. A backend supplies it, and every method is a collective.

    A micro-batch's output has a value for each sampled token. Only a pipeline's last stage returns outputs.
    """

    weights: Weights  # of the policy only
    shares_prefix: bool

    def __init__(self, spec: TrainerSpec, device: torch.device, role: Role = "policy") -> None:
        """Builds the model. The policy is built first, and the reference is only ever asked for `forward`."""

    def forward(self, micro_batches: Sequence[MicroBatch]) -> list[torch.Tensor]: ...

    def forward_backward(self, micro_batches: Sequence[MicroBatch], losses: Sequence[Loss]) -> list[torch.Tensor]:
        """Adds the gradient of the sum, over all ranks' micro-batches, of each one's loss of its output."""

    def optim_step(self, lr: float) -> float:
        """Returns the gradient's norm. If that is not finite, it drops the gradient and changes nothing else."""

    def save(self, folder: str) -> None: ...

    def offload(self) -> None:
        """Moves parameters and optimizer state to host memory. `weights` must still give their values."""

    def onload(self) -> None: ...


class LoraLearner(Protocol):
    """Describes a policy that trains with LoRA, and so is its own reference."""

    def forward_base(self, micro_batches: Sequence[MicroBatch]) -> list[torch.Tensor]:
        """Runs `forward` with the adapters switched off."""


class TrainerWorker:
    """Answers the controller's calls with this rank's learners, publisher and checkpointer."""

    def __init__(self, learner: type[Learner], spec: TrainerSpec) -> None:
        self._device = torch.device("cpu") if spec.gpu is None else torch.device("cuda", spec.gpu)
        # The work runs on one thread beside the server's, which stays free to answer.
        self._thread = ThreadPoolExecutor(1)
        self._config, self._offloaded = spec.config, False
        self._objective = Objective(spec.config)
        self._learners, self._publisher = self._thread.submit(self._build, learner, spec).result()
        timeout_s, patience_s = spec.config.trainer.timeout_s, spec.config.cluster.patience_s
        self._checkpointer = Checkpointer(self._learners, self._device, timeout_s, patience_s)
        self._heartbeat = Heartbeat(patience_s, timeout_s)
        self._thread.submit(self._make_room).result()

    async def ping(self, request: Empty) -> Empty:
        await self._heartbeat.next_beat()
        return Empty()

    async def info(self, request: Empty) -> Info:
        return Info(self._publisher.address, self._shares_prefix)

    async def forward(self, request: Forward) -> list[list[float]]:
        learner = self._learners.get(request.role)
        forward = learner.forward if learner else cast(LoraLearner, self._learners["policy"]).forward_base
        return await self._on_thread(self._run, forward, request.micro_batches)

    async def forward_backward(self, request: ForwardBackward) -> list[list[float]]:
        loss = self._objective.value if request.role == "value" else self._objective.policy
        errors: list[InputError] = []

        def loss_of(examples: list[Example], output: torch.Tensor) -> torch.Tensor:
            try:
                return loss(examples, output)
            except InputError as error:  # of the user's loss; the other ranks need this one to finish the pass
                errors.append(error)
                return output.sum() * torch.nan

        losses = [functools.partial(loss_of, examples) for examples in request.micro_batches]
        trajectories = [[example.trajectory for example in examples] for examples in request.micro_batches]
        forward_backward = functools.partial(self._learners[request.role].forward_backward, losses=losses)
        outputs = await self._on_thread(self._run, forward_backward, trajectories)
        if errors:
            raise errors[0]
        return outputs

    async def optim_step(self, request: OptimStep) -> float:
        return await self._on_thread(self._learners[request.role].optim_step, request.lr)

    async def publish(self, request: Publish) -> Empty:
        await self._on_thread(self._publisher.publish, request.version)
        await self._on_thread(self._make_room)
        return Empty()

    async def save(self, request: Folder) -> Empty:
        await self._on_thread(self._onloaded, self._learners["policy"].save, request.folder)
        return Empty()

    async def checkpoint(self, request: Folder) -> Empty:
        await self._on_thread(self._onloaded, self._checkpointer.start, Path(request.folder))
        return Empty()

    async def checkpointed(self, request: Empty) -> Empty:
        # A caller that hangs up must not cancel this rank's part of the write.
        if problem := await asyncio.shield(asyncio.wrap_future(self._checkpointer.writing)):
            raise WorkerError(problem)
        return Empty()

    async def restore(self, request: Folder) -> Empty:
        await self._on_thread(self._onloaded, self._checkpointer.restore, Path(request.folder))
        return Empty()

    @property
    def _shares_prefix(self) -> bool:
        return self._learners["policy"].shares_prefix

    def _build(self, learner: type[Learner], spec: TrainerSpec) -> tuple[dict[Role, Learner], Publisher]:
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
        roles = [role for role in roles_of(config) if not (role == "reference" and config.trainer.lora_rank)]
        built = {role: learner(spec, self._device, role) for role in roles}
        options = config.refit.model_dump(exclude={"timeout_s"})
        options["folder"] = config.refit.folder or Path(config.out, "published")
        return built, Publisher(built["policy"].weights, dtype=getattr(torch, config.dtype), host=spec.host, **options)

    def _make_room(self) -> None:
        """Leaves the GPU to whichever engines share it, until the next batch."""
        if self._config.trainer.offload and not self._offloaded:
            for learner in self._learners.values():
                learner.offload()
            self._offloaded = True
        if self._config.trainer.offload or self._config.cluster.colocate:
            torch.cuda.empty_cache()

    def _onload(self) -> None:
        if self._offloaded:
            for learner in self._learners.values():
                learner.onload()
            self._offloaded = False

    def _onloaded(self, function: Callable[[T], None], argument: T) -> None:
        """Calls `function` with the learners on their device, and then offloads them again if they were offloaded."""
        was_offloaded = self._offloaded
        self._onload()
        try:
            function(argument)
        finally:
            if was_offloaded:
                self._make_room()

    def _run(
        self, model: Callable[[list[MicroBatch]], list[torch.Tensor]], micro_batches: list[list[Trajectory]]
    ) -> list[list[float]]:
        """Runs the micro-batches, and returns the outputs of each trajectory."""
        self._onload()
        outputs = model([MicroBatch.of(each, self._device, self._shares_prefix) for each in micro_batches])
        if not outputs:
            return []
        joined = torch.cat(outputs).cpu()
        lengths = [sum(trajectory.sampled) for each in micro_batches for trajectory in each]
        return [part.tolist() for part in joined.split(lengths)] if lengths else []

    async def _on_thread(self, function: Callable[..., T], *arguments: Any) -> T:
        return await asyncio.get_running_loop().run_in_executor(self._thread, function, *arguments)


def main(learner: type[Learner]) -> None:
    for number in (signal.SIGHUP, signal.SIGINT, signal.SIGTERM):  # a scheduler sends them to every process of a job
        signal.signal(number, signal.SIG_IGN)  # the controller needs this rank to save, and then ends it
    logging.basicConfig(level=logging.INFO)
    worker = TrainerWorker(learner, spec := TrainerSpec.model_validate_json(sys.argv[1]))
    routes: list[rpc.Handler] = [worker.info, worker.ping, worker.forward, worker.forward_backward, worker.optim_step]
    routes += [worker.publish, worker.save, worker.checkpoint, worker.checkpointed, worker.restore]
    asyncio.run(rpc.serve({f"/{route.__name__}": route for route in routes}, spec.control_host))

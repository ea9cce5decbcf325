"""Runs one trainer rank. This part is the same for every backend."""

import asyncio
import functools
import gc
import logging
import signal
import sys
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from datetime import timedelta
from pathlib import Path
from typing import Any, Protocol, TypeVar, cast

import numpy as np
import torch
import torch.distributed as dist

from pitstop import rpc
from pitstop.algorithms.objective import Objective
from pitstop.algorithms.registry import roles_of
from pitstop.errors import InputError, WorkerError
from pitstop.images import Image
from pitstop.messages import Role, TrainerSpec, Usage
from pitstop.refit import Publisher
from pitstop.refit.model.inventory import Weights
from pitstop.rpc import Empty
from pitstop.trainers.checkpoint import Checkpointer, Stateful
from pitstop.trainers.context_parallel import context_group
from pitstop.trainers.heartbeat import Heartbeat
from pitstop.trainers.messages import (
    OUT_OF_MEMORY,
    Enqueue,
    Fetch,
    Folder,
    Forward,
    ForwardBackward,
    Info,
    OptimStep,
    Passed,
    Place,
    Publish,
)
from pitstop.trainers.micro_batch import Entropy, MicroBatch, MicroBatches
from pitstop.trainers.packing import Packing
from pitstop.trainers.usage import UsageMeter
from pitstop.trajectory import Example

log = logging.getLogger("pitstop")
T = TypeVar("T")
Loss = Callable[[torch.Tensor], torch.Tensor]


class Learner(Stateful, Protocol):
    """Trains one model in one role. A backend supplies it, and every method is a collective.

    A micro-batch's output has a value for each sampled token. A logprob is normalised over the micro-batch's
    `sampling_mask`. If it asks for `entropy`, the output may have that as a second column, which a bonus needs. Only a
    pipeline's last stage returns outputs. A micro-batch's tensors are built whenever it is read from its sequence, so
    read each when its turn comes.

    Under context parallelism, neighbouring data-parallel ranks get parts of the same micro-batches. A learner that
    allows that attends with `prefix_attention.attend`, and passes each output through `MicroBatch.whole`.
    """

    weights: Weights  # of the policy only
    packing: Packing
    place: Place

    def __init__(self, spec: TrainerSpec, device: torch.device, role: Role = "policy") -> None:
        """Builds the model. The policy is built first, and the reference is only ever asked for `forward`."""

    def forward(self, micro_batches: Sequence[MicroBatch]) -> list[torch.Tensor]: ...

    def forward_backward(self, micro_batches: Sequence[MicroBatch], losses: Sequence[Loss]) -> list[torch.Tensor]:
        """Adds the gradient of the sum, over all ranks' micro-batches, of each one's loss of its output."""

    def optim_step(self, lr: float, loss_scale: float = 1.0) -> float:
        """Divides the gradient by `loss_scale`, clips and applies it, and returns its norm before clipping.

        If that is not finite, it drops the gradient and changes nothing else.
        """

    def drop_gradient(self) -> None:
        """Drops the gradient, and all that a pass which failed halfway has left. Only a lone rank is asked."""

    def save(self, folder: str) -> None: ...

    def offload(self) -> None:
        """Moves parameters and optimizer state to host memory. `weights` must still give their values."""

    def onload(self) -> None: ...


class LoraLearner(Protocol):
    """Describes a policy that trains with LoRA, and so is its own reference."""

    def forward_base(self, micro_batches: Sequence[MicroBatch]) -> list[torch.Tensor]:
        """Runs `forward` with the adapters switched off."""


@dataclass
class _Call:
    """Holds the micro-batches of the controller's newest call until they have run, and then their outputs."""

    number: int
    micro_batches: list[list[Example]] = field(default_factory=list)
    images: dict[str, Image] = field(default_factory=dict)  # by digest
    outputs: np.ndarray | None = None

    def add(self, micro_batches: list[list[Example]]) -> None:
        """Takes more micro-batches, and gives each image the data that it had when it first came."""
        for images in (each.images for examples in micro_batches for example in examples for each in example.segments):
            images[:] = [self.images.setdefault(image.digest, image).at(image.start, image.stop) for image in images]
        self.micro_batches += micro_batches


class TrainerWorker:
    """Answers the controller's calls with this rank's learners, publisher and checkpointer."""

    def __init__(self, learner: type[Learner], spec: TrainerSpec) -> None:
        self._device = torch.device("cpu") if spec.gpu is None else torch.device("cuda", spec.gpu)
        # The work runs on one thread beside the server's, which stays free to answer.
        self._thread = ThreadPoolExecutor(1)
        self._config, self._offloaded = spec.config, False
        self._objective = functools.cache(Objective)  # so the user's loss is loaded once
        self._call = _Call(-1)
        self._learners, self._publisher = self._thread.submit(self._build, learner, spec).result()
        timeout_s, patience_s = spec.config.trainer.timeout_s, spec.config.cluster.patience_s
        if spec.config.trainer.cp > 1 and self._learners["policy"].packing == "padded":
            raise InputError("trainer.cp needs packed batches, and the model takes padded ones; this log says why")
        data_rank = self._learners["policy"].place.data_rank
        self._context = self._thread.submit(context_group, data_rank, spec.config.trainer.cp, timeout_s).result()
        self._checkpointer = Checkpointer(self._learners, self._device, timeout_s, patience_s)
        self._heartbeat = Heartbeat(patience_s, timeout_s)
        self._meter = UsageMeter(spec, self._device, self._learners["policy"].packing == "shared")
        self._thread.submit(self._make_room).result()

    async def ping(self, request: Empty) -> Empty:
        await self._heartbeat.next_beat()
        return Empty()

    async def info(self, request: Empty) -> Info:
        policy, address = self._learners["policy"], self._publisher.address if self._publisher else ""
        place = Place(policy.place.data_rank // self._config.trainer.cp, policy.place.has_outputs)
        return Info(address, policy.packing, place, self._config.dtype == "float16")

    async def enqueue(self, request: Enqueue) -> Empty:
        if request.call > self._call.number:
            self._call = _Call(request.call)
        self._current(request.call).add(request.micro_batches)
        return Empty()

    async def forward(self, request: Forward) -> Passed:
        if request.role == "reference" and self._config.trainer.lora_rank:
            forward = cast(LoraLearner, self._learners["policy"]).forward_base
        else:
            forward = self._learner(request.role).forward
        call = self._current(request.call)
        return await self._on_thread(self._run, forward, call, request.role, request.temperature)

    async def forward_backward(self, request: ForwardBackward) -> Passed:
        return await self._on_thread(self._forward_backward, self._current(request.call), request)

    async def fetch(self, request: Fetch) -> np.ndarray:
        outputs = self._current(request.call).outputs
        if outputs is None:
            raise WorkerError(f"this rank has no outputs of call {request.call}")
        return outputs[request.start : request.stop]

    async def optim_step(self, request: OptimStep) -> float:
        self._meter.updated |= request.role == "policy"
        return await self._on_thread(self._learner(request.role).optim_step, request.lr, request.loss_scale)

    async def usage(self, request: Empty) -> Usage:
        return await self._on_thread(self._meter.take)

    async def publish(self, request: Publish) -> Empty:
        if not self._publisher:
            raise WorkerError("this trainer has no publisher, since its run has no engines")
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

    def _current(self, number: int) -> _Call:
        if number != self._call.number:
            raise WorkerError(f"call {number} is not the one that this rank holds, which is {self._call.number}")
        return self._call

    def _learner(self, role: Role) -> Learner:
        if role not in self._learners:
            raise InputError(f"the trainer holds no {role} model")
        return self._learners[role]

    def _build(self, learner: type[Learner], spec: TrainerSpec) -> tuple[dict[Role, Learner], Publisher | None]:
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
        if not config.generates:
            return built, None
        options = config.refit.model_dump(exclude={"in_flight", "lora", "timeout_s"})
        options["quantization"] = config.engine.quantization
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
            began = time.perf_counter()
            for learner in self._learners.values():
                learner.onload()
            if self._device.type == "cuda":
                torch.cuda.synchronize()
            log.info("back from host memory in %.3f s", time.perf_counter() - began)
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

    def _forward_backward(self, call: _Call, request: ForwardBackward) -> Passed:
        objective = self._objective(request.loss)
        loss: Callable[..., torch.Tensor] = objective.value if request.role == "value" else objective.policy
        errors: list[InputError] = []
        finite: list[torch.Tensor] = []

        def loss_of(examples: list[Example], output: torch.Tensor) -> torch.Tensor:
            if self._config.dtype == "float16":
                output.register_hook(lambda gradient: finite.append(gradient.isfinite().all()))
            try:
                return loss(examples, *(output.unbind(1) if output.ndim > 1 else [output])) * request.loss_scale
            except InputError as error:  # of the user's loss; the other ranks need this one to finish the pass
                errors.append(error)
                return output.sum() * torch.nan

        losses = [functools.partial(loss_of, examples) for examples in call.micro_batches]
        model = functools.partial(self._learner(request.role).forward_backward, losses=losses)
        passed = self._run(
            model, call, request.role, request.loss.temperature, request.recompute, bool(request.loss.entropy)
        )
        if errors:
            raise errors[0]
        return Passed(passed.out_of_memory, finite=all(finite))

    def _run(
        self,
        model: Callable[[MicroBatches], list[torch.Tensor]],
        call: _Call,
        role: Role,
        temperature: float,
        recompute: Sequence[float] | None = None,
        bonus: bool = False,
    ) -> Passed:
        """Runs a call's micro-batches, and keeps their outputs in their place. Only a backward pass has `recompute`."""
        micro_batches, call.micro_batches, call.images = call.micro_batches, [], {}
        shares = [0.0] * len(micro_batches) if recompute is None else recompute
        segments = [[segment for example in examples for segment in example.segments] for examples in micro_batches]
        entropy: Entropy = "off"
        if role == "policy" and self._config.generates:
            entropy = "trained" if bonus else "measured"
        packing = self._learners["policy"].packing
        self._onload()
        try:
            outputs = model(MicroBatches(segments, self._device, packing, temperature, shares, entropy, self._context))
        except torch.OutOfMemoryError as error:
            if dist.get_world_size() > 1:  # the others wait in a collective
                raise
            log.warning("a pass ran out of memory: %s", str(error))
        else:
            self._meter.add(segments, role, backward=recompute is not None)
            if outputs:
                call.outputs = torch.cat(outputs).to("cpu", torch.float32).numpy()
                if call.outputs.ndim > 1:
                    call.outputs, entropies = call.outputs.T
                    self._meter.add_entropies(entropies)
            return Passed()
        gc.collect()  # the activations, which the error's frames have held until here
        for learner in self._learners.values():
            learner.drop_gradient()
        torch.cuda.empty_cache()
        return Passed(out_of_memory=True)

    async def _on_thread(self, function: Callable[..., T], *arguments: Any) -> T:
        try:
            return await asyncio.get_running_loop().run_in_executor(self._thread, function, *arguments)
        except torch.OutOfMemoryError as error:
            log.exception("the GPU's memory ran out")
            raise WorkerError(OUT_OF_MEMORY) from error


def main(learner: type[Learner]) -> None:
    for number in (signal.SIGHUP, signal.SIGINT, signal.SIGTERM):  # a scheduler sends them to every process of a job
        signal.signal(number, signal.SIG_IGN)  # the controller needs this rank to save, and then ends it
    logging.basicConfig(level=logging.INFO)
    worker = TrainerWorker(learner, spec := TrainerSpec.model_validate_json(sys.argv[1]))
    routes: list[rpc.Handler] = [worker.info, worker.ping, worker.enqueue, worker.forward, worker.forward_backward]
    routes += [worker.fetch, worker.optim_step, worker.usage, worker.publish, worker.save]
    routes += [worker.checkpoint, worker.checkpointed, worker.restore]
    asyncio.run(rpc.serve({f"/{route.__name__}": route for route in routes}, spec.control_host))

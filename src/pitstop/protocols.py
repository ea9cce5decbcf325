"""Defines what the controller needs of engines, trainers and launchers."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, NoReturn, Protocol, Self, runtime_checkable

import numpy as np

from pitstop.config.schema import (
    Config,
    EngineConfig,
    TrainerConfig,
)
from pitstop.messages import (
    EngineInfo,
    GenerateRequest,
    LoraSpec,
    LossSpec,
    Role,
    Scaling,
    ScoreRequest,
    Usage,
)
from pitstop.rpc import Client
from pitstop.trajectory import Example, Sample


class Engine(Protocol):
    """Is the client of one replica. The class also declares how its server starts and what it can do.

    The server itself pauses for each call that concerns the weights, between two tokens. It generates whenever they are
    whole, so after a release or a torn commit, requests wait for a commit that succeeds.
    """

    module: ClassVar[str]  # run with `python -m`, given an EngineSpec
    requires: ClassVar[dict[str, str]]  # module to import -> what to install
    spans_nodes: ClassVar[bool]  # whether a replica's ranks may be on several nodes

    @staticmethod
    def check(config: EngineConfig, model_config: Any) -> None:
        """Raises InputError for settings that this engine cannot run."""

    def __init__(self, client: Client, timeout_s: float) -> None: ...

    async def info(self) -> EngineInfo:
        """Describes the replica. It is also the health check, so it should pass through whatever runs the model."""

    async def generate(self, request: GenerateRequest) -> list[Sample]: ...

    async def score(self, request: ScoreRequest) -> list[np.ndarray]:
        """Returns the logprob of each token of each continuation. Distillation uses it."""

    async def attach(self, address: str, replica: str, timeout_s: float) -> None:
        """Starts a RefitWorker of that publisher in every rank."""

    async def commit(self, version: int, timeout_s: float) -> None:
        """Writes the staged version and drops every cache. Requests in flight keep their tokens, and go on."""

    async def release(self, timeout_s: float) -> None:
        """Gives up the memory of the weights and the cache, for a trainer on the same GPUs."""

    async def restore(self, timeout_s: float) -> None:
        """Takes that memory back. The weights hold nothing until the next commit."""


@runtime_checkable
class ReportsProgress(Protocol):
    """Marks an engine that shows whether it is getting on with its requests, which therefore need no deadline.

    One that cannot must give each request the `timeout_s` that it was made with.
    """

    timeout_s: float  # for which it may have requests and make no progress

    async def progress(self) -> int:
        """Returns a count that rises as the model works. It takes the place of `info` as the health check."""


@runtime_checkable
class KeepsCache(Protocol):
    """Marks an engine whose running requests can keep their KV cache through a commit."""

    async def commit_keeping(self, version: int, timeout_s: float) -> None:
        """Does what `commit` does, but leaves running requests their cache. No other request may ever use it."""


@runtime_checkable
class Recognisable(Protocol):
    """Marks an engine that can tell its own servers from others. Any other matches if `info` succeeds."""

    async def recognised(self) -> bool:
        """Says whether the server is this engine. It changes nothing, and may raise NoRouteError for no."""


@runtime_checkable
class ChecksColocation(Protocol):
    """Marks an engine that cannot release its GPU memory under some settings."""

    @staticmethod
    def check_colocated(config: EngineConfig) -> None:
        """Raises InputError for those settings. It is called only for engines that take turns with a trainer."""


@runtime_checkable
class ServesAdapters(Protocol):
    """Marks an engine that can be started with `EngineSpec.lora`. Any other gets merged weights."""

    @staticmethod
    def why_merged(config: EngineConfig, model_config: Any) -> str:
        """Returns why it cannot serve an adapter for this model with these settings, or nothing if it can."""


@runtime_checkable
class ReturnsRouting(Protocol):
    """Marks an engine that can be started with `EngineSpec.routing`, and then heeds `SamplingParams.routing`."""

    @staticmethod
    def why_no_routing(config: Config) -> str:
        """Returns why it cannot return each token's experts in this run, or nothing if it can."""


@runtime_checkable
class PublishesAdapters(Protocol):
    """Marks a trainer's backend that publishes only its LoRA adapter if `refit.lora` is "adapter"."""

    @staticmethod
    def adapter_of(config: TrainerConfig, model_config: Any) -> LoraSpec | None:
        """Describes the adapter that it would train, or returns None if it can tell only once the model is loaded."""


class TrainerBackend(Protocol):
    """Declares how a trainer's ranks start, and which models and layouts it can run."""

    module: ClassVar[str]  # run with `python -m` for each rank, given a TrainerSpec
    requires: ClassVar[dict[str, str]]  # module to import -> what to install

    @staticmethod
    def check(config: TrainerConfig, model_config: Any) -> None:
        """Raises InputError for a model or a layout that this trainer cannot run."""


class Trainer(Protocol):
    """Calls all ranks of a trainer as one."""

    async def address(self) -> str:
        """Returns the address at which engines reach this trainer's publisher."""

    async def ping(self) -> None:
        """Checks that every rank answers. Each does within moments, even at work, while it reaches the others."""

    async def forward(
        self, examples: Sequence[Example], role: Role = "policy", temperature: float = 1.0
    ) -> list[np.ndarray]:
        """Returns for each example a float32 for each sampled token: its logprob, or the value before it."""

    async def forward_backward(
        self, examples: Sequence[Example], loss: LossSpec, role: Role = "policy"
    ) -> list[np.ndarray]:
        """Adds to the gradient, and returns what `forward` would. The value model minimises its squared error."""

    async def optim_step(self, lr: float, role: Role = "policy") -> float:
        """Clips and applies the gradient, and returns its norm before clipping.

        If the gradient, a loss or an output since the last update was not finite, it drops the gradient, changes
        nothing else, and returns NaN.
        """

    def scaling(self, role: Role) -> Scaling:
        """Describes that model's last `optim_step`. It is asked only in float16."""

    async def usage(self) -> Usage:
        """Waits until the GPUs have done all that they were given, and returns the usage since the last call."""

    async def publish(self, version: int) -> None:
        """Offers the policy's current weights to the engines as that version."""

    async def save(self, folder: Path) -> None:
        """Writes the policy as a Hugging Face folder that has all else of the folder that it started from."""

    async def checkpoint(self, folder: Path) -> None:
        """Copies all its state, and returns while that is written: `model/` as `save` does, and `trainer/`."""

    async def checkpointed(self) -> None:
        """Waits for that write, and raises if it failed on any rank. Other calls go on meanwhile."""

    async def restore(self, folder: Path) -> None:
        """Loads a checkpoint, which any number of ranks may have written."""


@dataclass(frozen=True)
class Node:
    """Describes a machine, and the CPUs and GPUs that are free on it."""

    address: str
    cpus: int
    gpus: int
    busy_gpus: int = 0
    shared: bool = False  # nothing reserves its CPUs and GPUs, so a run may put several processes on each


@dataclass(frozen=True)
class Claim:
    """Says what a run reserves on one node. Commands there see only those GPUs, numbered from 0."""

    node: str
    cpus: int
    gpus: int

    def __str__(self) -> str:
        return f"{self.cpus} CPUs and {self.gpus} GPUs"


@dataclass(frozen=True)
class Command:
    """Describes a process for a launcher to start."""

    name: str
    argv: Sequence[str]
    env: Mapping[str, str]  # added to the launcher's own
    node: str = ""  # as a claim names it
    reads: Sequence[str] = ()  # paths that its node must have
    shares: Sequence[str] = ()  # folders that its node must share with the controller's


class Process(Protocol):
    """Stands for a command that has announced its URL, or for several that live and die together."""

    url: str

    async def failure(self) -> NoReturn:
        """Raises UnreachableError, with the end of its log, when it exits."""

    async def stop(self) -> None:
        """Ends it and all its descendants, if they still run."""


class Launcher(Protocol):
    """Starts and supervises commands. Leaving its context, or dying, ends them all."""

    @staticmethod
    def nodes() -> list[Node]:
        """Returns the cluster's nodes, the controller's own first, or none if all runs on this machine."""

    def __init__(self, logs: Path) -> None: ...

    async def __aenter__(self) -> Self: ...

    async def __aexit__(self, *_: object) -> None: ...

    async def reserve(self, claims: Sequence[Claim], patience_s: float) -> None:
        """Reserves the claims. It raises, and does not wait, if they are no longer free."""

    async def address(self, node: str) -> str:
        """Returns where the claim on that node now is. If the node is lost, the claim first moves to another."""

    async def start(self, command: Command, timeout_s: float) -> Process:
        """Starts a command, and returns once it listens.

        A command that fails to start is stopped. One with an earlier one's name adds to its log.
        """

"""Defines what the controller needs of engines, trainers and launchers, and the messages that it sends them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, NoReturn, Protocol, Self, runtime_checkable

import msgspec
import numpy as np
from msgspec.structs import force_setattr
from pydantic import BaseModel

from pitstop.config.schema import (
    Config,
    EngineConfig,
    Importance,
    KlEstimator,
    Quantization,
    RolloutConfig,
    TrainerConfig,
)
from pitstop.rpc import Client
from pitstop.trajectory import Example, Sample, token_array

Token = Annotated[int, msgspec.Meta(ge=0)]
Seed = Annotated[int, msgspec.Meta(ge=-(2**63), le=2**63 - 1)]
Role = Literal["policy", "reference", "value"]  # the models that a trainer may hold


class SamplingParams(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """Says how to sample. It goes from the config to every engine. Temperature 0 is greedy."""

    max_tokens: Annotated[int, msgspec.Meta(ge=1, le=2**24)]
    temperature: Annotated[float, msgspec.Meta(ge=0)] = 1.0
    stop_tokens: Annotated[tuple[Token, ...], msgspec.Meta(max_length=4096)] = ()

    @classmethod
    def of(cls, config: RolloutConfig, stop_tokens: Sequence[int] = ()) -> Self:
        return cls(config.max_tokens, config.temperature, tuple(stop_tokens))

    def limited_to(self, max_tokens: int) -> Self:
        """Returns these settings, for a sample of at most so many tokens."""
        return msgspec.structs.replace(self, max_tokens=min(max_tokens, self.max_tokens))


class GenerateRequest(msgspec.Struct, frozen=True, eq=False):
    """Asks for one sample of the prompt for each seed."""

    prompt: np.ndarray  # int32
    seeds: Annotated[list[Seed], msgspec.Meta(min_length=1, max_length=4096)]
    params: SamplingParams
    last_turn: bool = False  # a hint that no later prompt will extend this one, so its KV cache is not worth keeping

    def __post_init__(self) -> None:
        force_setattr(self, "prompt", _some_tokens("the prompt", self.prompt))


class ScoreRequest(msgspec.Struct, frozen=True, eq=False):
    """Asks for the logprob, at temperature 1, of each token of each continuation of the prompt."""

    prompt: np.ndarray  # int32, as the continuations are
    continuations: Annotated[list[np.ndarray], msgspec.Meta(min_length=1, max_length=4096)]

    def __post_init__(self) -> None:
        force_setattr(self, "prompt", _some_tokens("the prompt", self.prompt))
        force_setattr(self, "continuations", [_some_tokens("a continuation", each) for each in self.continuations])


def _some_tokens(name: str, tokens: np.ndarray) -> np.ndarray:
    tokens = token_array(tokens)
    if not len(tokens):
        raise ValueError(f"{name} has no tokens")
    return tokens


class LossSpec(msgspec.Struct, frozen=True):
    """Says what a call of `forward_backward` minimises for the policy. The examples' weights average it."""

    name: str = "clipped"  # one of `algorithms.losses.LOSSES`, or the user's own as `file.py:function`
    clip_low: float = 0.2  # ratios are clipped to between 1 - clip_low and 1 + clip_high
    clip_high: float = 0.2
    kl: float = 0.0  # the weight of the KL to the examples' `reference`
    importance_cap: float | None = None  # with a cap, tokens are weighted by their old probability over the engine's
    temperature: float = 1.0  # at which the logprobs are computed
    dual_clip: float | None = None  # the rest are as in `AlgorithmConfig`
    kl_estimator: KlEstimator = "k3"
    importance: Importance = "token"
    importance_floor: float | None = None


class Attach(msgspec.Struct, frozen=True, tag=True):
    """Tells a replica at which address the publisher is, and under which name to fetch weights from it."""

    address: str
    replica: str
    timeout_s: float


class Commit(msgspec.Struct, frozen=True, tag=True):
    """Tells a replica to switch to a version that it has staged."""

    version: int
    keep: bool = False  # whether running requests keep their KV cache


class EngineInfo(msgspec.Struct, frozen=True):
    """Describes a running replica."""

    ranks: int
    dtype: str
    config: str | None = None  # the JSON of the model config that it started with, if it can say
    quantization: str | None = None  # "fp8" if it takes the weights of a publisher with that quantization


class EngineStatus(EngineInfo, frozen=True):
    """Describes a running replica, and counts the work that it has done."""

    progress: int = 0  # see ReportsProgress


class LoraSpec(BaseModel):
    """Describes a LoRA adapter. A layer's factors are published as `LAYER.lora_A.weight` and `LAYER.lora_B.weight`."""

    rank: int
    scale: float  # of the factors' product
    layers: dict[str, tuple[int, int]]  # each one's outputs and inputs, by its name in the transformers model

    @property
    def parameters(self) -> int:
        return self.rank * sum(map(sum, self.layers.values()))


class EngineSpec(BaseModel):
    """Holds the arguments with which an engine's server module is started."""

    model: str
    dtype: str
    quantization: Quantization | None = None  # with one, it quantises the model as it loads it, as a publisher would
    lora: LoraSpec | None = None  # with one, it keeps the weights that it loads, and refits write only this adapter
    tp: int = 1
    gpus: list[int] = []  # consecutive; none means the CPU
    gpu_share: float = 1.0  # the part of each GPU that is this replica's to use
    staged_copy: bool = False  # whether refits keep a second copy of the weights on its GPUs
    context: int | None = None  # the most tokens that a request of the run can come to
    colocated: bool = False  # whether it will be asked to release its memory
    seed: int = 0
    args: dict[str, Any] | list[str] = {}
    host: str = "127.0.0.1"
    port: int = 0  # 0 lets the OS choose
    text: bool = False  # whether clients may send text, which takes a tokenizer
    name: str | None = None  # what those clients call the model
    nodes: int = 1  # that the replica spans, each with its own command, an equal part of the ranks, and its own `gpus`
    node: int = 0  # this command's place among them; the first one serves
    rendezvous: str = ""  # where their ranks meet


class TrainerSpec(BaseModel):
    """Holds the arguments with which one rank of a trainer is started."""

    config: Config  # with its device, dtype and transport resolved
    model: str
    rank: int
    gpu: int | None
    rendezvous: str
    host: str  # the address at which engines reach this rank
    control_host: str = "127.0.0.1"  # and at which the controller does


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


@dataclass(frozen=True)
class Scaling:
    """Describes the loss scaling of one update in float16."""

    loss_scale: float
    repeats: int  # how many times the gradient overflowed, and was computed again with a lower scale


class Usage(msgspec.Struct, frozen=True):
    """Says what a trainer, or one of its ranks, has computed in some time, and on what."""

    tokens: int = 0  # in the policy's backward passes; a prefix that was computed once counts once
    flops: float = 0.0  # of all passes of all models
    peak_flops: dict[str, float] = {}  # that each GPU can do in a second, by its UUID; none unless all are known
    peak_bytes: int = 0  # the most GPU memory that any rank has held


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

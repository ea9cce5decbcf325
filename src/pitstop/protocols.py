"""What the controller knows of engines, trainers and launchers, and the messages it exchanges with them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, ClassVar, NoReturn, Protocol, Self, runtime_checkable

import msgspec
from pydantic import BaseModel

from pitstop.config import Config, EngineConfig, TrainerConfig
from pitstop.rpc import Client

Token = Annotated[int, msgspec.Meta(ge=0)]
NO_VERSION = -1  # of tokens that were not sampled, or were sampled before the first refit


class GenerateRequest(msgspec.Struct, frozen=True):
    """One sample for each seed. Temperature 0 is greedy."""

    prompt: Annotated[list[Token], msgspec.Meta(min_length=1)]
    seeds: Annotated[list[int], msgspec.Meta(min_length=1, max_length=4096)]
    max_tokens: Annotated[int, msgspec.Meta(ge=1)]
    temperature: Annotated[float, msgspec.Meta(ge=0)]
    stop_tokens: list[Token] = []


class Sample(msgspec.Struct):
    """Aligned lists. Logprobs are of the distribution that was sampled, after temperature."""

    tokens: list[int] = []
    logprobs: list[float] = []
    versions: list[int] = []
    stopped: bool = False  # the last token is a stop token


class Trajectory(msgspec.Struct, frozen=True):
    """One context, as aligned lists. Where `sampled` is false, the logprob and version mean nothing."""

    tokens: list[int]
    sampled: list[bool]
    logprobs: list[float]
    versions: list[int]

    @classmethod
    def of(cls, prompt: list[int], sample: Sample) -> Self:
        return cls(
            tokens=prompt + sample.tokens,
            sampled=[False] * len(prompt) + [True] * len(sample.tokens),
            logprobs=[0.0] * len(prompt) + sample.logprobs,
            versions=[NO_VERSION] * len(prompt) + sample.versions,
        )


class Example(msgspec.Struct, frozen=True):
    trajectory: Trajectory
    advantage: float


class Gap(msgspec.Struct, frozen=True):
    """How far the trainer's logprobs are from the engine's, on tokens that the trainer's version sampled."""

    tokens: int = 0
    total: float = 0.0
    max: float = 0.0

    @property
    def mean(self) -> float:
        return self.total / self.tokens if self.tokens else 0.0

    def __add__(self, other: Self) -> Self:
        return type(self)(self.tokens + other.tokens, self.total + other.total, max(self.max, other.max))


class Attach(msgspec.Struct, frozen=True, tag=True):
    address: str
    replica: str
    timeout_s: float


class Commit(msgspec.Struct, frozen=True, tag=True):
    version: int


class EngineInfo(msgspec.Struct, frozen=True):
    ranks: int
    dtype: str


class EngineSpec(BaseModel):
    """What an engine's server module is started with."""

    model: str
    dtype: str
    tp: int = 1
    gpus: list[int] = []  # consecutive; none means the CPU
    gpu_share: float = 1.0  # the part of each GPU that is this replica's to use
    colocated: bool = False  # whether it will be asked to release its memory
    seed: int = 0
    args: dict[str, Any] | list[str] = {}
    host: str = "127.0.0.1"
    port: int = 0  # 0 lets the OS choose
    text: bool = False  # whether clients may send text, which takes a tokenizer
    name: str | None = None  # what those clients call the model


class TrainerSpec(BaseModel):
    """What a trainer's worker module is started with."""

    config: Config  # with its device, dtype and transport resolved
    model: str
    rank: int
    gpu: int | None
    rendezvous: str
    host: str  # the address at which engines reach this rank


class Engine(Protocol):
    """One replica. The class also declares how its server starts and what it can do.

    The server itself pauses for each call that concerns the weights, between two tokens. It generates whenever they are
    whole, so after a release or a torn commit, requests wait for a commit that succeeds.
    """

    module: ClassVar[str]  # run with `python -m`, given an EngineSpec
    requires: ClassVar[dict[str, str]]  # module to import -> what to install

    @staticmethod
    def check(config: EngineConfig, model_config: Any) -> None:
        """Raises InputError for settings that this engine cannot run."""

    def __init__(self, client: Client, timeout_s: float) -> None: ...

    async def info(self) -> EngineInfo: ...

    async def generate(self, request: GenerateRequest) -> list[Sample]: ...

    async def attach(self, address: str, replica: str, timeout_s: float) -> None:
        """Starts a Follower of that publisher in every rank."""

    async def commit(self, version: int, timeout_s: float) -> None:
        """Writes the staged version and drops every cache. Requests in flight keep their tokens, and go on."""

    async def release(self, timeout_s: float) -> None:
        """Gives up the memory of the weights and the cache, for a trainer on the same GPUs."""

    async def restore(self, timeout_s: float) -> None:
        """Takes that memory back. The weights hold nothing until the next commit."""


@runtime_checkable
class Recognisable(Protocol):
    """An engine that can tell its own servers from others. One that cannot is taken to match if `info` succeeds."""

    async def recognised(self) -> bool:
        """Whether the server is this engine. It changes nothing, and may raise NoRouteError for no."""


class TrainerBackend(Protocol):
    module: ClassVar[str]  # run with `python -m` for each rank, given a TrainerSpec
    requires: ClassVar[dict[str, str]]

    @staticmethod
    def check(config: TrainerConfig, model_config: Any) -> None:
        """Raises InputError for a model or a layout that this trainer cannot run."""


class Trainer(Protocol):
    """All ranks of a trainer."""

    async def address(self) -> str:
        """Its publisher's."""

    async def accumulate(self, examples: Sequence[Example], version: int) -> Gap:
        """Computes the gradient at the current weights, which are `version`."""

    async def update(self, lr: float) -> float:
        """Clips and applies the gradient. Returns its norm before clipping."""

    async def publish(self, version: int) -> None: ...

    async def save(self, folder: Path) -> None:
        """Writes the weights and their config as a Hugging Face folder."""


@dataclass(frozen=True)
class Command:
    name: str
    argv: Sequence[str]
    env: Mapping[str, str]  # added to the launcher's own


class Launcher(Protocol):
    """Starts and supervises commands. Leaving its context, or dying, ends them all."""

    def __init__(self, logs: Path) -> None: ...

    async def __aenter__(self) -> Self: ...

    async def __aexit__(self, *_: object) -> None: ...

    async def start(self, command: Command, timeout_s: float) -> str:
        """Returns the URL that the command announces."""

    async def failure(self) -> NoReturn:
        """Raises WorkerError, with the end of its log, when any command exits."""

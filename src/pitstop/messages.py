"""Defines what the controller and its backends tell each other: how to start, what to compute, and what they did."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Literal, Self

import msgspec
import numpy as np
from msgspec.structs import force_setattr
from pydantic import BaseModel

from pitstop.config.layout import ReplicaLayout
from pitstop.config.schema import (
    Config,
    Importance,
    KlCorrection,
    KlEstimator,
    Quantization,
    RolloutConfig,
)
from pitstop.images import Image, check_places
from pitstop.trajectory import token_array

Token = Annotated[int, msgspec.Meta(ge=0)]
Seed = Annotated[int, msgspec.Meta(ge=-(2**63), le=2**63 - 1)]
Role = Literal["policy", "reference", "value"]  # the models that a trainer may hold


class SamplingParams(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """Says how to sample. It goes from the config to every engine. Temperature 0 is greedy."""

    max_tokens: Annotated[int, msgspec.Meta(ge=1, le=2**24)]
    temperature: Annotated[float, msgspec.Meta(ge=0)] = 1.0
    stop_tokens: Annotated[tuple[Token, ...], msgspec.Meta(max_length=4096)] = ()
    top_p: Annotated[float, msgspec.Meta(gt=0, le=1)] = 1.0  # keeps the fewest tokens whose probabilities reach this
    top_k: Annotated[int, msgspec.Meta(ge=1, le=2**24)] | None = None  # keeps only so many of the likeliest tokens
    stop: tuple[str, ...] = ()  # see `stop_strings.py`; an engine that ignores them only wastes tokens
    sampling_mask: bool = False  # whether to return the tokens that `top_k` and `top_p` have left; it needs a `top_k`
    routing: bool = False  # whether to return each token's experts; the server must have started with that too

    @classmethod
    def of(cls, config: RolloutConfig, stop_tokens: Sequence[int] = (), routing: bool = False) -> Self:
        """Returns the settings of training."""
        top_k = config.most_kept
        settings = config.max_tokens, config.temperature, tuple(stop_tokens), config.top_p, top_k
        return cls(*settings, sampling_mask=bool(top_k), routing=routing)

    @property
    def truncates(self) -> bool:
        """Says whether tokens are drawn from only a part of the vocabulary."""
        return self.temperature > 0 and (self.top_p < 1 or self.top_k is not None)

    @property
    def returns_mask(self) -> bool:
        """Says whether a sample has a sampling mask, and logprobs that are renormalised over it."""
        return self.sampling_mask and self.truncates and self.top_k is not None

    def limited_to(self, max_tokens: int) -> Self:
        """Returns these settings, for a sample of at most so many tokens."""
        return msgspec.structs.replace(self, max_tokens=min(max_tokens, self.max_tokens))


class GenerateRequest(msgspec.Struct, frozen=True, eq=False):
    """Asks for one sample of the prompt for each seed."""

    prompt: np.ndarray  # int32
    seeds: Annotated[list[Seed], msgspec.Meta(min_length=1, max_length=4096)]
    params: SamplingParams
    last_turn: bool = False  # a hint that no later prompt will extend this one, so its KV cache is not worth keeping
    images: list[Image] = []  # of the prompt, in order

    def __post_init__(self) -> None:
        force_setattr(self, "prompt", _some_tokens("the prompt", self.prompt))
        check_places(self.images, len(self.prompt))


class ScoreRequest(msgspec.Struct, frozen=True, eq=False):
    """Asks for the logprob, at temperature 1, of each token of each continuation of the prompt."""

    prompt: np.ndarray  # int32, as the continuations are
    continuations: Annotated[list[np.ndarray], msgspec.Meta(min_length=1, max_length=4096)]
    images: list[Image] = []  # in order; those past the prompt are in every continuation, as later turns may show some

    def __post_init__(self) -> None:
        force_setattr(self, "prompt", _some_tokens("the prompt", self.prompt))
        force_setattr(self, "continuations", [_some_tokens("a continuation", each) for each in self.continuations])
        check_places(self.images, len(self.prompt) + min(map(len, self.continuations), default=0))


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
    kl_clamp: float | None = None
    kl_correction: KlCorrection | None = None
    value_clip: float | None = None
    entropy: float = 0.0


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
    # The experts, outputs and inputs of each stacked weight. Its factors are stacked too, and named as a layer's are.
    experts: dict[str, tuple[int, int, int]] = {}

    @property
    def parameters(self) -> int:
        return self.rank * sum(map(sum, self.layers.values())) + self.of_experts

    @property
    def of_experts(self) -> int:
        """Returns how many of its parameters are in the experts' factors."""
        return self.rank * sum(count * (outputs + inputs) for count, outputs, inputs in self.experts.values())


class EngineSpec(BaseModel):
    """Holds the arguments with which an engine's server module is started."""

    model: str
    dtype: str
    quantization: Quantization | None = None  # with one, it quantises the model as it loads it, as a publisher would
    lora: LoraSpec | None = None  # with one, it keeps the weights that it loads, and refits write only this adapter
    routing: bool = False  # whether it records each token's experts, for requests that ask for them
    tp: int = 1
    dp: int = 1
    ep: int = 1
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
    tower: bool = False  # whether a multimodal model needs its vision tower; without, an engine may leave that out
    nodes: int = 1  # that the replica spans, each with its own command, an equal part of the ranks, and its own `gpus`
    node: int = 0  # this command's place among them; the first one serves
    rendezvous: str = ""  # where their ranks meet

    @property
    def layout(self) -> ReplicaLayout:
        return ReplicaLayout(self.tp, self.dp, self.ep)


class TrainerSpec(BaseModel):
    """Holds the arguments with which one rank of a trainer is started."""

    config: Config  # with its device, dtype and transport resolved
    model: str
    rank: int
    gpu: int | None
    rendezvous: str
    host: str  # the address at which engines reach this rank
    control_host: str = "127.0.0.1"  # and at which the controller does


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
    entropy: tuple[float, int] = (0.0, 0)  # the policy's sum, and over how many tokens, until its first update

"""Every setting of a run. docs/config.md describes them."""

import math
from typing import Annotated, Any, Literal

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

Seconds = Annotated[float, Field(gt=0, le=1e6)]
Beta = Annotated[float, Field(ge=0, lt=1)]
Name = Annotated[str, Field(min_length=1)]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, frozen=True, allow_inf_nan=False)


class DataConfig(Section):
    train: Name
    eval: str | None = None
    prompt_column: Name | None = None
    answer_column: Name | None = None
    system: str | None = None


class RewardConfig(Section):
    functions: Annotated[list[Name], Field(min_length=1)] = ["math"]


class RolloutConfig(Section):
    prompts: PositiveInt = 8
    samples: Annotated[int, Field(ge=2, le=4096)] = 8
    max_tokens: PositiveInt = 256
    temperature: Annotated[float, Field(ge=1e-3)] = 1.0


class AlgorithmConfig(Section):
    name: Literal["grpo"] = "grpo"
    max_staleness: Literal[0] = 0
    max_logprob_gap: PositiveFloat | None = None


class TrainerConfig(Section):
    backend: Name = "fsdp"
    ranks: PositiveInt = 1
    tp: PositiveInt = 1
    pp: PositiveInt = 1
    ep: PositiveInt = 1
    python: Name | None = None
    lr: NonNegativeFloat = 1e-6
    schedule: Literal["constant", "linear", "cosine"] = "constant"
    warmup_steps: NonNegativeInt = 0
    betas: Annotated[list[Beta], Field(min_length=2, max_length=2)] = [0.9, 0.999]
    weight_decay: NonNegativeFloat = 0.0
    max_grad_norm: PositiveFloat = 1.0
    micro_batch_tokens: PositiveInt = 4096
    gradient_checkpointing: bool = False
    offload: bool = False
    timeout_s: Seconds = 1800.0

    @model_validator(mode="before")
    @classmethod
    def _least_ranks_by_default(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        ways = [given.get(key) for key in ("tp", "pp", "ep")]
        return {"ranks": math.prod(way for way in ways if isinstance(way, int) and way > 0)} | given


class EngineConfig(Section):
    backend: Name = "builtin"
    replicas: PositiveInt = 1
    tp: PositiveInt = 1
    python: Name | None = None
    urls: list[Name] = []
    args: dict[str, Any] | list[str] = {}
    timeout_s: Seconds = 1800.0


class RefitConfig(Section):
    transport: Name = "auto"
    mode: Literal["auto", "staged", "streamed"] = "auto"
    delta: Literal["auto", "on", "off"] = "auto"
    relay: bool = True
    bucket_mb: PositiveFloat = 256.0
    folder: Name | None = None
    keep: PositiveInt = 2
    timeout_s: Seconds = 300.0


class ClusterConfig(Section):
    launcher: Name = "local"
    colocate: bool = False


class Config(Section):
    model: Name
    out: Name
    steps: PositiveInt = 100
    seed: Annotated[int, Field(ge=0, lt=2**31)] = 0
    checkpoint_every: NonNegativeInt = 0
    device: Literal["auto", "cpu", "cuda"] = "auto"
    dtype: Literal["auto", "float32", "bfloat16"] = "auto"
    data: DataConfig
    reward: RewardConfig = RewardConfig()
    rollout: RolloutConfig = RolloutConfig()
    algorithm: AlgorithmConfig = AlgorithmConfig()
    trainer: TrainerConfig = TrainerConfig()
    engine: EngineConfig = EngineConfig()
    refit: RefitConfig = RefitConfig()
    cluster: ClusterConfig = ClusterConfig()

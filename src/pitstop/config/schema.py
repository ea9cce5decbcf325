"""Every setting of a run.

`python docs/config.py` makes the table of docs/config.md from this file. A description that ends in `Default: ...`
states a default that is worked out elsewhere.
"""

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
Share = Annotated[float, Field(ge=0, le=1)]
Average = Literal["sequences", "tokens", "constant", "sum"]
Name = Annotated[str, Field(min_length=1)]
Names = Annotated[list[Name], Field(min_length=1)]

HUB_PREFIX, GYM_PREFIX = "hf:", "gym:"


class Section(BaseModel):
    """Is the base of every table of the config: frozen, strictly typed, and closed to unknown keys."""

    model_config = ConfigDict(
        extra="forbid", strict=True, frozen=True, allow_inf_nan=False, use_attribute_docstrings=True
    )


class DataConfig(Section):
    """Says where the tasks are, and how their rows become prompts."""

    train: Name | Names
    """The [tasks](data.md): a file, a glob, `hf:NAME:SUBSET:SPLIT`, `gym:NAME`, or a list of these."""
    eval: str | Names | None = None
    """Held-out tasks, named likewise. They are answered greedily before and after training."""
    prompt_column: Name | None = None
    """The column with the prompt. Default: found by name."""
    answer_column: Name | None = None
    """The column with the answer. A dot reaches into a column, as in `extra_info.answer`. Default: found by name."""
    prompt_template: Name | None = None
    """Makes the prompt from several columns, as in `"{Body} {Question}"`."""
    template_args: dict[str, Any] = {}
    """Arguments for the chat template, such as `{ enable_thinking = false }`. A row's `chat_template_kwargs` overrides
    them."""
    system: str | None = None
    """A system turn for prompts that have none. `""` displaces the chat template's default one."""
    max_prompt_tokens: PositiveInt | None = None
    """Tasks with longer prompts are skipped, and counted. No prompt is ever cut."""


class RewardConfig(Section):
    """Names the reward functions, and weighs them."""

    functions: list[Name] = ["math"]
    """[Built-in rewards](rewards.md) by name, and your own as `file.py:function` or `module:function`. With `distill`
    or an `environment.function`, the default is none."""
    weights: list[float] = []
    """A weight for each function, in their order. Default: 1 each."""
    timeout_s: Seconds = 60.0
    """For each call of a function."""


class RolloutConfig(Section):
    """Says how much each step samples, and at which temperature."""

    prompts: PositiveInt = 8
    """Prompts in a step."""
    samples: Annotated[int, Field(ge=1, le=4096)] = 8
    """Samples of each prompt."""
    max_tokens: PositiveInt = 256
    """The longest completion, or turn."""
    temperature: Annotated[float, Field(ge=1e-3, le=1e6)] = 1.0
    """Sampling is never truncated by top-p or top-k."""


class EnvironmentConfig(Section):
    """Names the environment and the tools of multi-turn episodes, and sets their limits."""

    function: Name | None = None
    """An [environment](environments.md), as `file.py:function`."""
    tools: list[Name] = []
    """Functions that the model may call, each as `file.py:function`."""
    max_turns: PositiveInt = 8
    """The model's replies in an episode."""
    max_tokens: PositiveInt | None = None
    """The whole context of an episode. Default: the model's context."""
    max_tool_tokens: PositiveInt = 1024
    """A tool's output is cut to this."""
    tool_timeout_s: Seconds = 60.0
    """For each call of a tool."""


class AlgorithmConfig(Section):
    """Chooses the advantage, the loss and the updates. A setting that is None takes the named algorithm's value."""

    name: Literal["grpo", "dr_grpo", "dapo", "gspo", "cispo", "rloo", "reinforce++", "ppo", "distill"] = "grpo"
    """See [Algorithms](algorithms.md)."""
    advantage: Name | None = None
    """Your own, as `file.py:function`. Default: by name."""
    loss: Name | None = None
    """Your own, as `file.py:function`. Default: by name."""
    average: Average | None = None
    """How tokens' losses are averaged. Default: by name."""
    clip_low: Share | None = None
    """Ratios are clipped at 1 less this. Default: by name."""
    clip_high: NonNegativeFloat | None = None
    """Ratios are clipped at 1 plus this. Default: by name."""
    kl: NonNegativeFloat = 0.0
    """The weight of the KL to the starting model. Above 0, the trainer keeps that model."""
    mini_batches: PositiveInt = 1
    """Parts of a batch, each with its own update."""
    epochs: PositiveInt = 1
    """Passes over a batch."""
    resamples: NonNegativeInt | None = None
    """Rounds in which groups of equal rewards are replaced by new prompts. Default: 4 for `dapo`, or 0."""
    overlong_tokens: NonNegativeInt | None = None
    """Over so many tokens before the limit, a penalty grows to 1. Default: a fifth of `rollout.max_tokens` for `dapo`,
    or 0."""
    gamma: Share = 1.0
    """The discount for each token, in `ppo` and `reinforce++`."""
    gae_lambda: Share = 0.95
    """GAE's, in `ppo`."""
    value_lr: NonNegativeFloat = 1e-5
    """The value model's peak learning rate, in `ppo`."""
    max_staleness: Annotated[int, Field(ge=0, le=64)] = 0
    """How many versions generation may [run ahead](asynchronous.md). At 0, it and training take turns."""
    importance_cap: Annotated[float, Field(ge=1)] | None = None
    """Weights tokens by the trainer's probability over the engine's, up to this. Default: 2 with staleness, or none."""
    max_logprob_gap: PositiveFloat | None = None
    """The mean gap between the trainer's logprobs and an engine's that stops the run; see
    [the check](training.md#the-logprob-mismatch-check). Default: by the dtype and the run's earlier steps."""


class TrainerConfig(Section):
    """Chooses the training backend, its parallel layout and its optimizer."""

    backend: Name = "fsdp"
    """A trainer's name, or `module:Class`."""
    ranks: PositiveInt = 1
    """Trainer processes. On GPUs each takes one. Default: tp x pp x ep."""
    tp: PositiveInt = 1
    """Tensor-parallel ranks, for [Megatron](trainer.md#megatron)."""
    pp: PositiveInt = 1
    """Pipeline stages, likewise."""
    ep: PositiveInt = 1
    """Expert-parallel ranks, likewise."""
    python: Name | None = None
    """The trainer's interpreter. It needs Pitstop installed. Default: this one."""
    lr: NonNegativeFloat = 1e-6
    """AdamW's peak learning rate."""
    schedule: Literal["constant", "linear", "cosine"] = "constant"
    """`linear` and `cosine` take the rate down to zero."""
    warmup_steps: NonNegativeInt = 0
    """Steps over which the rate rises linearly."""
    betas: Annotated[list[Beta], Field(min_length=2, max_length=2)] = [0.9, 0.999]
    """AdamW's."""
    weight_decay: NonNegativeFloat = 0.0
    """AdamW's, on every parameter."""
    max_grad_norm: PositiveFloat = 1.0
    """The gradient is clipped to this norm."""
    micro_batch_tokens: PositiveInt = 4096
    """Tokens in a forward pass on one rank, as [packed](trainer.md). A longer sequence goes alone. It changes memory
    use, not the gradient."""
    share_prefix: bool = True
    """Compute each prompt once for its group, where the model allows."""
    gradient_checkpointing: bool = False
    """Recompute each layer in the backward pass, to save memory."""
    offload: bool = False
    """Keep parameters and optimizer state in host memory between steps."""
    lora_rank: NonNegativeInt = 0
    """Above 0, train only a [LoRA](trainer.md#lora) adapter of this rank."""
    lora_alpha: PositiveFloat = 32.0
    """The adapter is scaled by this over its rank."""
    lora_targets: list[Name] = []
    """Names of the layers to adapt, such as `q_proj`. Default: all linear layers of the decoder."""
    timeout_s: Seconds = 1800.0
    """For the trainer to start, and for each call to it."""

    @model_validator(mode="before")
    @classmethod
    def _least_ranks_by_default(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        ways = [given.get(key) for key in ("tp", "pp", "ep")]
        return {"ranks": math.prod(way for way in ways if isinstance(way, int) and way > 0)} | given


class EngineConfig(Section):
    """Chooses the inference backend, and the replicas to start or to use."""

    backend: Name = "builtin"
    """An engine's name, or `module:Class`."""
    replicas: PositiveInt = 1
    """Servers to start."""
    tp: PositiveInt = 1
    """Tensor-parallel ranks in each."""
    python: Name | None = None
    """The engine's interpreter. It needs Pitstop installed. Default: this one."""
    urls: list[Name] = []
    """Running servers to use instead of starting any."""
    args: dict[str, Any] | list[str] = {}
    """The engine's own settings; see [Engines](engines.md). Override one with `engine.args.name=value`."""
    timeout_s: Seconds = 1800.0
    """For a server to start, and for a replica that has requests to go without [progress](recovery.md). A request
    itself may take any time."""


class TeacherConfig(EngineConfig):
    """Names the teacher in distillation, and the servers that run it."""

    model: Name | None = None
    """The teacher in `distill`: a hub name or a folder, with the student's tokenizer. Its servers' weights are never
    touched."""


class RefitConfig(Section):
    """Says how new weights get from the trainer to the engines."""

    transport: Name = "auto"
    """A [transport](refit.md#transports), or `auto`."""
    mode: Literal["auto", "staged", "streamed"] = "auto"
    """`streamed` is for where a staging buffer has no room; see [Refit](refit.md#modes)."""
    delta: Literal["auto", "on", "off"] = "auto"
    """`on` sends only what changed, `off` sends everything, and `auto` takes the faster; see
    [Deltas](refit.md#deltas)."""
    relay: bool = True
    """Replicas pass a version on to each other; see [Relay](refit.md#relay)."""
    bucket_mb: PositiveFloat = 256.0
    """The largest size, in MiB, of the units that are fetched and verified."""
    folder: Name | None = None
    """Where the `disk` transport stores versions. Default: `<out>/published`."""
    keep: PositiveInt = 2
    """How many of them it keeps."""
    timeout_s: Seconds = 300.0
    """For each phase of a refit."""


class ClusterConfig(Section):
    """Says where the workers run, and what happens when one is lost."""

    launcher: Name = "local"
    """`local`, [`ray`](clusters.md), or `module:Class`."""
    colocate: bool = False
    """Put the engines on the trainer's GPUs, and free their memory while it trains."""
    restarts: NonNegativeInt = 3
    """How often each replica, and the trainer, is [started again](recovery.md) after it is lost. The count resets
    after 20 healthy steps."""
    patience_s: Seconds = 60.0
    """How long a worker may leave a health check unanswered."""


class Config(Section):
    """Holds every setting of a run."""

    model: Name
    """A hub name, or a Hugging Face folder. Models that need their own code are not run."""
    out: Name
    """The run's folder. It must not hold another run. Default: `runs/<config's name>`."""
    steps: PositiveInt = 100
    """Batches to learn from."""
    seed: Annotated[int, Field(ge=0, lt=2**31)] = 0
    """Sets the order of tasks, and the sampling."""
    checkpoint_every: NonNegativeInt = 50
    """Steps between [checkpoints](recovery.md); 0 for none but the one that a run writes when a signal or an error
    ends it."""
    keep_checkpoints: PositiveInt = 3
    """How many of the newest are kept."""
    trackers: list[Literal["tensorboard", "wandb"]] = []
    """These [get the metrics](training.md#reports) as well."""
    device: Literal["auto", "cpu", "cuda"] = "auto"
    """`auto` is `cuda` if there is a GPU."""
    dtype: Literal["auto", "float32", "bfloat16"] = "auto"
    """Of compute, the engines and the saved model. `auto` is `float32` on a CPU and `bfloat16` on a GPU. Master weights
    are always float32."""
    data: DataConfig
    reward: RewardConfig = RewardConfig()
    rollout: RolloutConfig = RolloutConfig()
    environment: EnvironmentConfig = EnvironmentConfig()
    algorithm: AlgorithmConfig = AlgorithmConfig()
    trainer: TrainerConfig = TrainerConfig()
    engine: EngineConfig = EngineConfig()
    teacher: TeacherConfig = TeacherConfig()
    refit: RefitConfig = RefitConfig()
    cluster: ClusterConfig = ClusterConfig()

    @model_validator(mode="before")
    @classmethod
    def _no_reward_by_default_where_something_else_teaches(cls, given: Any) -> Any:
        match given:
            case {"algorithm": {"name": "distill"}} | {"environment": {"function": str()}} if not given.get("reward"):
                return given | {"reward": {"functions": []}}
        return given

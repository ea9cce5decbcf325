"""Every setting of a run.

`python docs/config.py` makes the table of docs/config.md from this file. A description that ends in `Default: ...`
states a default that is worked out elsewhere.
"""

import math
import re
import shlex
from itertools import takewhile
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from pitstop.config.layout import ReplicaLayout

Seconds = Annotated[float, Field(gt=0, le=1e6)]
Beta = Annotated[float, Field(ge=0, lt=1)]
Share = Annotated[float, Field(ge=0, le=1)]
Average = Literal["sequences", "tokens", "constant", "sum"]
KlEstimator = Literal["k1", "k2", "k3", "abs", "k1+", "k3+"]
KlCorrection = Literal["current", "sampling"]
Importance = Literal["token", "sequence", "sequence_mask", "off"]
InFlight = Literal["recompute", "keep"]
Quantization = Literal["fp8"]
Name = Annotated[str, Field(min_length=1)]
Names = Annotated[list[Name], Field(min_length=1)]
# Environment variables may hold secrets, so no dump or repr of a config has them.
Variables = Annotated[
    dict[str, Annotated[str, BeforeValidator(lambda value: str(value) if type(value) is int else value)]],
    Field(exclude=True, repr=False),
]

HUB_PREFIX, GYM_PREFIX = "hf:", "gym:"
TASKSET = "taskset"  # as a source of tasks, those of environment.verifiers
TASKSET_RANGE = re.compile(rf"{TASKSET}(\[(?P<start>-?\d+)?:(?P<stop>-?\d+)?\])?")


def public_words(command: list[str]) -> list[str]:
    """Returns a command's program and its script. An option, a variable, a URL or any later word may be a secret."""
    return list(takewhile(lambda word: not re.search(r"^-|=|://", word), command[:2]))


def names_a_model(reward: str) -> bool:
    """Says whether an entry of `reward.functions` is a reward model's hub name or folder."""
    return "/" in reward and not reward.endswith(".py") and not re.match(r"regex:|.*:[\w.]*$", reward)


class Section(BaseModel):
    """Is the base of every table of the config: frozen, strictly typed, and closed to unknown keys."""

    model_config = ConfigDict(
        extra="forbid", strict=True, frozen=True, allow_inf_nan=False, use_attribute_docstrings=True
    )


class DataConfig(Section):
    """Says where the tasks are, and how their rows become prompts."""

    train: Name | Names
    """Names the [tasks](data.md) to train on: a file, a glob, a hub dataset as `hf:NAME:SUBSET:SPLIT`, a reasoning-gym
    generator as `gym:NAME`, or a list of these. With `environment.verifiers` it is `taskset`, or a range such as
    `taskset[:1000]`, and may be left out."""
    eval: str | Names | dict[Name, Name | Names] | None = None
    """Names the validation tasks, in any form that `data.train` takes, or as a table of named sets that each take such
    a form. The model is evaluated on them, and never trained on them. On the command line, set one as
    `data.eval.NAME=FILE`."""
    prompt_column: Name | None = None
    """Names the column of the data that holds the prompt. Default: found by its [usual names](data.md#columns)."""
    answer_column: Name | None = None
    """Names the column of the data that holds the correct answer. A dot selects a field inside a column, as in
    `extra_info.answer`. Default: found by its [usual names](data.md#columns)."""
    image_column: Name | None = None
    """Names the column of the data that holds a row's [images](images.md). Default: found by its usual names."""
    prompt_template: Name | None = None
    """Builds each prompt from [several columns](data.md#a-prompt-in-several-columns), as in `"{Body} {Question}"`."""
    template_args: dict[str, Any] = {}
    """Passes arguments to the model's chat template, such as `{ enable_thinking = false }`. A row's own
    `chat_template_kwargs` column overrides them."""
    system: str | None = None
    """Adds this system message to every prompt that has none. An empty one, `""`, replaces the chat template's default
    system message."""
    shuffle: bool = True
    """Takes the tasks of `data.train` in a new random order in each epoch. If false, they keep their order."""
    max_prompt_tokens: PositiveInt | None = None
    """Skips the tasks whose prompts have more tokens than this, and says how many. No prompt is ever truncated."""
    max_tokens: PositiveInt | None = None
    """Makes `sft` skip the rows that have more tokens than this, with their replies, and say how many. No row is ever
    truncated. Default: a row that is longer than the model's context is an error."""
    images: bool = False
    """Lets the model see the [images](images.md) that an environment, a tool or an agent shows it. It turns itself on
    if any task has an image."""
    max_image_pixels: PositiveInt | None = None
    """Scales down an image that has more pixels than this, before the model's processor gets it, so that it takes fewer
    tokens. Default: only the processor resizes images."""


class RewardConfig(Section):
    """Names the reward functions, and weighs them."""

    functions: list[Name] = ["math"]
    """Lists the [reward functions](rewards.md): built-in ones by name, reward models as `owner/name` or `./folder`, and
    your own as `file.py:function` or `module:function`. With `distill`, `sft`, an `environment.function`, an agent, or
    a class of tools that has `get_reward`, the default is none."""
    weights: list[float] = []
    """Gives each of `reward.functions` a weight, in the same order. An episode's reward is the weighted sum. Default: 1
    each."""
    timeout_s: Seconds = 60.0
    """Limits one call of a reward function to this many seconds. Waiting for a turn, and importing, do not count."""
    concurrency: PositiveInt = 16
    """Limits how many calls of each reward function run at once, whether it is plain or async."""
    retries: NonNegativeInt = 2
    """Sets how often a call that [fails](rewards.md#failures) is tried again before its episode is left out."""
    batched: list[Name] = []
    """Names the reward functions that get [one process](rewards.md#rewards-that-load-a-model), as one that loads a
    model needs. Those in TRL's form also get a whole batch in each call."""
    args: dict[str, dict[str, Any]] = {}
    """Passes keyword arguments to your reward functions, by the name of each, as verl's `reward_kwargs` does. On the
    command line, set one as `reward.args.FUNCTION.name=value`."""


class RewardModelConfig(Section):
    """Says how the reward models among `reward.functions` run."""

    device: Annotated[str, Field(pattern=r"^(auto|cpu|cuda(:\d+)?)$")] = "auto"
    """Chooses where a reward model runs on the controller's machine: `cpu`, or a GPU such as `cuda:0`. `cuda` is the
    last GPU, and `auto` takes that unless there is none or `device` is `cpu`."""
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = "auto"
    """Sets the precision of a reward model. `auto` is `float32` on a CPU, and the model's own on a GPU."""
    label: Name | None = None
    """Names the label whose probability is the reward, for a classifier that has several, such as `POSITIVE`."""
    truncate: Literal["start", "end"] | None = None
    """Cuts a text that is too long for a reward model at its `start` or its `end`. Default: its episode fails."""
    batch_tokens: PositiveInt = 8192
    """Limits the tokens, with padding, of one forward pass of a reward model. A longer text gets a pass of its own."""


class JudgeConfig(Section):
    """Names the server and the rubric of the reward `judge`."""

    url: Name | None = None
    """Gives the base URL of the judge's OpenAI-compatible server, such as `http://localhost:8000/v1`."""
    model: Name | None = None
    """Names the model that judges, as its server knows it. Default: the server's only model."""
    rubric: Name | None = None
    """Tells the judge what earns a score from 0 to 10. `{name}` stands for a column of the task. Default: agreement
    with the task's answer if it has one, and otherwise correctness and helpfulness."""
    key_variable: Name | None = None
    """Names the environment variable that holds the server's API key, such as `OPENAI_API_KEY`. Default: no key is
    sent."""
    args: dict[str, Any] = {}
    """Adds fields to each request to the judge, such as `{ temperature = 0, max_tokens = 1024 }`."""


class RolloutConfig(Section):
    """Says how much each step samples, and at which temperature."""

    prompts: PositiveInt = 8
    """Sets how many prompts each step takes. A step's batch has `rollout.prompts` x `rollout.samples` episodes. With
    `sft`, it has this many rows."""
    samples: Annotated[int, Field(ge=1, le=4096)] = 8
    """Sets the group size: how many episodes are sampled for each prompt."""
    max_tokens: PositiveInt = 256
    """Limits each reply of the model to this many tokens. In a multi-turn episode, the limit is for each turn."""
    temperature: Annotated[float, Field(ge=1e-3, le=1e6)] = 1.0
    """Sets the sampling temperature for training."""
    top_p: Annotated[float, Field(gt=0, le=1)] = 1.0
    """Samples each token from the fewest likeliest ones whose probabilities add up to this. The trainer
    [renormalises](algorithms.md#top-p-and-top-k) over the same tokens."""
    top_k: Annotated[int, Field(ge=1, le=2048)] | None = None
    """Samples each token from only this many of the likeliest ones. Default: off, or 512 with a `rollout.top_p` below
    1."""
    stop: list[str] = []
    """Lists [stop strings](training.md#stop-strings-and-stop-tokens). A reply ends with the token that completes one,
    and its text ends there too."""
    stop_tokens: Annotated[list[NonNegativeInt | Name], Field(max_length=1024)] = []
    """Lists tokens that end a reply, each by its id or its text, besides the model's own end of turn."""
    workers: Annotated[int, Field(ge=1, le=256)] | None = None
    """Sets how many processes play episodes, on the controller's machine. Default: one for every four cores, up to 8,
    or one if the environment loads a model."""
    max_failed: Share = 0.1
    """Sets the share of a step's episodes that may [fail](rewards.md#failures), after their retries. If more do, the
    run saves and stops."""

    @property
    def most_kept(self) -> int | None:
        """Returns the top-k of training. Top-p alone gets one too, since each token's kept set goes to the trainer."""
        return self.top_k or (512 if self.top_p < 1 else None)


class EvalConfig(Section):
    """Says when and how the model is evaluated on the validation tasks, and which model is kept as the best."""

    every: NonNegativeInt = 0
    """Evaluates the model every so many steps, as well as before the first and after the last."""
    samples: Annotated[int, Field(ge=1, le=4096)] = 1
    """Sets how many episodes are sampled for each validation task. It is the k of avg@k and pass@k."""
    temperature: Annotated[float, Field(ge=0, le=1e6)] = 0.0
    """Sets the sampling temperature for evaluation. At 0, the model answers greedily."""
    top_p: Annotated[float, Field(gt=0, le=1)] = 1.0
    """Samples each token of an evaluation from the fewest likeliest ones whose probabilities add up to this."""
    top_k: PositiveInt | None = None
    """Samples each token of an evaluation from only this many of the likeliest ones. Default: off."""
    max_tokens: PositiveInt | None = None
    """Limits each reply in an evaluation to this many tokens. Default: `rollout.max_tokens`."""
    pass_reward: Name | None = None
    """Names the reward that decides whether a sample passes, for pass@k. Default: the first."""
    pass_threshold: float = 1.0
    """Sets the least value of `eval.pass_reward` with which a sample passes."""
    keep_best: Name | None = None
    """Names a metric of `eval.jsonl`, such as `sets/aime/reward/mean`. The model with its highest value, or with the
    lowest `loss`, is kept in `best/`."""


class EnvironmentConfig(Section):
    """Names the environment, the tools or the agent of multi-turn episodes, and sets their limits."""

    function: Name | None = None
    """Names your [environment](environments.md), an async function that plays one episode, as `file.py:function`."""
    tools: list[Name] = []
    """Lists the Python functions that the model may call as [tools](environments.md), each as `file.py:function`. A
    [class](environments.md#tools-with-state) gives its public methods, with an instance for each episode."""
    mcp: Name | list[Name] = []
    """Names the [MCP servers](environments.md#mcp-servers) whose tools the model may call: each a command, a URL, or a
    JSON file of `mcpServers`."""
    max_instances: PositiveInt = 32
    """Limits how many episodes with a class of tools or MCP servers each rollout worker has open at once."""
    agent: Name | None = None
    """Names your [agent](agents.md), a function that plays one episode by calling the API of OpenAI or Anthropic, as
    `file.py:function`. It gets by name what it declares of `task`, `base_url`, `api_key` and `model`."""
    command: Name | Names | None = None
    """Runs [a program in any language](agents.md#a-program-in-any-language) as the agent of each episode. It is a list
    of words, or text that is split into words. No shell reads it."""
    verifiers: Name | None = None
    """Trains on [a verifiers taskset](agents.md#a-verifiers-taskset), with its own tasks and rewards. It is the name of
    an installed taskset, or the path of its file or package."""
    verifiers_args: dict[str, Any] = {}
    """Passes settings to verifiers, as its own `[env]` table does, such as `{ agent.harness.id = "bash" }`."""
    verifiers_python: Name | None = None
    """Names the Python that has verifiers 0.4 and the taskset. Default: the one that runs Pitstop."""
    pass_env: list[Name] = []
    """Names the environment variables that a `command` or a taskset gets although they look like secrets."""
    max_programs: PositiveInt = 16
    """Limits how many episodes of a `command` or a taskset each rollout worker plays at once."""
    max_turns: PositiveInt = 8
    """Limits how many times the model may reply in one episode. Default: 8, or 64 for an agent."""
    max_tokens: PositiveInt | None = None
    """Limits an episode's whole context, with its prompt, replies and tool results, to this many tokens. Default: the
    model's context length."""
    max_tool_tokens: PositiveInt = 1024
    """Truncates each result of a tool to this many tokens."""
    tool_timeout_s: Seconds = 60.0
    """Limits one call of a tool to this many seconds, and also an environment's own work between two turns, or an
    agent's between two calls of the model."""
    retries: NonNegativeInt = 2
    """Sets how often an episode whose environment [fails](environments.md#failures) is played again before it is left
    out."""

    @property
    def has_agent(self) -> bool:
        """Says whether episodes are played through the gateway, with the agent's own prompts and tools."""
        return bool(self.agent) or self.runs_programs

    @property
    def runs_programs(self) -> bool:
        """Says whether the agent is another program, and not a function."""
        return bool(self.command or self.verifiers)

    @property
    def argv(self) -> list[str]:
        """Returns the words of `command`."""
        return shlex.split(self.command) if isinstance(self.command, str) else self.command or []

    @property
    def program_name(self) -> str:
        """Returns `command` or `verifiers` for a message, without folders, or options, which may hold secrets."""
        words = public_words(self.argv or [self.verifiers or ""])
        return " ".join(Path(word).name for word in words)

    @property
    def own_code(self) -> bool:
        """Says whether the user's code plays each episode. It gets the whole task, and may return a reward."""
        return bool(self.function) or self.has_agent

    @property
    def multi_turn(self) -> bool:
        """Says whether an episode may have more than one reply."""
        return self.own_code or bool(self.tools or self.mcp)

    @property
    def mcp_entries(self) -> list[str]:
        return [self.mcp] if isinstance(self.mcp, str) else self.mcp

    @model_validator(mode="before")
    @classmethod
    def _more_turns_for_an_agent(cls, given: Any) -> Any:
        if isinstance(given, dict) and cls.model_construct(**given).has_agent:
            return {"max_turns": 64} | given
        return given

    @model_validator(mode="after")
    def _an_agent_plays_alone(self) -> "EnvironmentConfig":
        if len(agents := [key for key in ("agent", "command", "verifiers") if getattr(self, key)]) > 1:
            raise ValueError(f"a run has one agent; remove environment.{agents[0]} or environment.{agents[1]}")
        if (self.verifiers_args or self.verifiers_python) and not self.verifiers:
            raise ValueError("environment.verifiers must name the taskset that the other keys are for")
        if self.pass_env and not self.runs_programs:
            raise ValueError("environment.pass_env is for environment.command and environment.verifiers")
        if self.has_agent and (self.function or self.tools or self.mcp):
            other = next(key for key in ("function", "tools", "mcp") if getattr(self, key))
            raise ValueError(f"an agent plays its episodes with tools of its own; remove environment.{other}")
        return self


class AlgorithmConfig(Section):
    """Chooses the advantage, the loss and the updates. A setting that is None takes the named algorithm's value."""

    name: Literal["grpo", "dr_grpo", "dapo", "gspo", "cispo", "rloo", "reinforce++", "ppo", "distill", "sft"] = "grpo"
    """Chooses the [algorithm](algorithms.md), which sets the advantage, the loss, and the defaults of the other keys of
    `[algorithm]`. `sft` is [supervised fine-tuning](sft.md)."""
    advantage: Name | None = None
    """Replaces the algorithm's advantage with [another built-in one](algorithms.md#other-advantages-and-losses), or
    with your own function of a group's rewards, given as `file.py:function`. Default: set by `algorithm.name`."""
    advantage_eps: PositiveFloat = 1e-4
    """Is added to the standard deviation by which GRPO's advantage is divided."""
    loss: Name | None = None
    """Replaces the algorithm's loss with [another built-in one](algorithms.md#other-advantages-and-losses), or with
    your own function, given as `file.py:function`. Default: set by `algorithm.name`."""
    average: Average | None = None
    """Chooses how the losses of the tokens are [averaged](algorithms.md) into the loss of an update. Default: set by
    `algorithm.name`."""
    clip_low: Share | None = None
    """Sets the lower bound of the importance ratio in the loss to 1 - `clip_low`. Default: set by `algorithm.name`."""
    clip_high: NonNegativeFloat | None = None
    """Sets the upper bound of the importance ratio in the loss to 1 + `clip_high`. Default: set by `algorithm.name`."""
    dual_clip: Annotated[float, Field(gt=1)] | None = None
    """Limits the ratio of a token with a negative advantage to this, as [dual-clip PPO](algorithms.md#clipping) does.
    Default: off."""
    mask_truncated: bool = False
    """Leaves the episodes that were cut off at a limit [out of the loss](algorithms.md#truncated-episodes). Their
    rewards still count in the others' advantages."""
    mask_mismatch: Annotated[float, Field(gt=1)] | None = None
    """Leaves an episode out of the loss if the trainer's and the engine's probabilities of its tokens
    [differ](algorithms.md#importance-weights) by more than this factor on average. Default: off."""
    entropy: NonNegativeFloat = 0.0
    """Sets the coefficient of the [entropy bonus](algorithms.md#entropy), which keeps the policy from becoming sure of
    its tokens too early."""
    kl: NonNegativeFloat = 0.0
    """Sets the coefficient of the KL penalty, which keeps the policy near the starting model. Above 0, the trainer also
    holds that model as a frozen reference."""
    kl_estimator: KlEstimator | None = None
    """Chooses how the KL penalty is [estimated](algorithms.md#kl-penalty) from a token. Default: `k3` in the loss, and
    `k1` in the reward."""
    kl_in: Literal["loss", "reward"] | None = None
    """Chooses whether the KL penalty is added to the `loss` or taken from the `reward`. Default: set by
    `algorithm.name`."""
    kl_clamp: PositiveFloat | None = None
    """Limits the magnitude of each token's estimate of the KL, to the reference or to a teacher. Default: no limit."""
    kl_correction: KlCorrection | None = None
    """Multiplies a KL in the loss by [a ratio that has a gradient](algorithms.md#kl-penalty): the policy's probability
    over its `current` value, or over the engine's (`sampling`). Default: off."""
    mini_batches: PositiveInt = 1
    """Splits each step's batch into this many mini-batches, each of which makes one update of the optimizer."""
    epochs: PositiveInt = 1
    """Sets how many times the trainer goes through each step's batch, as PPO's epochs do. It does not count passes over
    the dataset."""
    resamples: NonNegativeInt | None = None
    """Turns on dynamic sampling: a group whose rewards are all equal is replaced by a new prompt, up to this many
    times `rollout.prompts` in a step. Default: 4 for `dapo`, otherwise 0."""
    overlong_tokens: NonNegativeInt | None = None
    """Penalises a reply that comes within this many tokens of `rollout.max_tokens`. The penalty grows from 0 towards
    the limit, and is taken from the reward. Default: a fifth of `rollout.max_tokens` for `dapo`, otherwise 0."""
    overlong_penalty: PositiveFloat = 1.0
    """Sets the penalty of `algorithm.overlong_tokens` for a reply that reaches the limit."""
    reward_range: Annotated[list[float], Field(min_length=2, max_length=2)] | None = None
    """Clamps each reward to between 0 and 1, and [stretches](algorithms.md#shaping-rewards) that onto this range, such
    as `[-1, 1]`. Default: rewards stay as they are."""
    truncated_reward: float | None = None
    """Gives an episode that was cut off at a limit this reward in place of its own. Default: it keeps its own."""
    gamma: Share = 1.0
    """Sets the factor by which `ppo` and `reinforce++` discount later rewards, for each token."""
    gae_lambda: Share = 0.95
    """Sets lambda of generalised advantage estimation (GAE) in `ppo`. A lower one relies more on the value model."""
    value_lr: NonNegativeFloat = 1e-5
    """Sets the peak learning rate of the value model (the critic) in `ppo`."""
    value_clip: PositiveFloat | None = None
    """Clips the value model's loss in `ppo`, so that a step gains nothing by moving a value further than this. Default:
    off."""
    value_warmup_steps: NonNegativeInt = 0
    """Trains only the value model in this many steps at the start of a `ppo` run."""
    max_staleness: Annotated[int, Field(ge=0, le=64)] = 0
    """Turns on [asynchronous training](asynchronous.md): a token may be trained on up to this many weight versions
    after it was sampled. At 0, generation and training take turns."""
    importance_cap: Annotated[float, Field(ge=1)] | None = None
    """Turns on truncated importance sampling: each token's loss is weighted by the trainer's probability of the token
    over the engine's, up to this cap. Default: 2 with `algorithm.max_staleness`, `engine.quantization` or either of the
    next two keys, otherwise off."""
    importance: Importance | None = None
    """Chooses whether an [importance weight](algorithms.md#importance-weights) is the ratio of a `token`, that of its
    whole episode (`sequence`), a token's but masked by episode (`sequence_mask`), or `off`. Default: `token`."""
    importance_floor: Share | None = None
    """Masks importance weights and does not truncate them: one below this, or above `importance_cap`, becomes 0.
    Default: they are truncated."""
    max_logprob_gap: PositiveFloat | None = None
    """Stops the run if the trainer's and an engine's logprobs of the same tokens
    [differ](training.md#the-logprob-mismatch-check) by more than this on average. Default: worked out from the dtype
    and the run's earlier steps."""


class TrainerConfig(Section):
    """Chooses the training backend, its parallel layout and its optimizer."""

    backend: Name = "fsdp"
    """Chooses the [training backend](trainer.md): `fsdp`, `megatron`, or your own as `module:Class`."""
    ranks: PositiveInt = 1
    """Sets how many trainer processes run in all. On GPUs, each takes one GPU. Default: tp x pp x
    dp_replicate x the least common multiple of ep and cp, which use the same ranks."""
    dp_replicate: PositiveInt = 1
    """Keeps this many copies of the model in the FSDP2 trainer, each sharded over `ranks / dp_replicate` neighbouring
    ranks. That is [HSDP](trainer.md#hsdp): it takes more memory, and only gradients travel between the copies."""
    tp: PositiveInt = 1
    """Sets the tensor-parallel size of the [Megatron](trainer.md#megatron) trainer: how many ranks share each layer.
    Between layers they share its tokens, which is sequence parallelism."""
    pp: PositiveInt = 1
    """Sets the pipeline-parallel size of the Megatron trainer: into how many stages the layers are split."""
    ep: PositiveInt = 1
    """Sets the [expert-parallel](trainer.md#expert-parallelism) size of either trainer: how many ranks share the
    experts of an MoE model."""
    cp: PositiveInt = 1
    """Sets the [context-parallel](trainer.md#context-parallelism) size of either trainer: how many ranks share the
    tokens of each micro-batch, and so of each long sequence."""
    python: Name | None = None
    """Names the Python interpreter that runs the trainer. Its environment needs Pitstop installed. Default: the one
    that runs `pitstop`."""
    env: Variables = {}
    """Sets [environment variables](clusters.md#environment-variables) for the trainer's processes. They are not stored
    with the run. On the command line, set one as `trainer.env.NAME=value`."""
    lr: NonNegativeFloat = 1e-6
    """Sets the peak learning rate of the optimizer, which is AdamW. Default: `1e-06`; for `sft`, `2e-05`, or
    `2e-04` with LoRA."""
    schedule: Literal["constant", "linear", "cosine"] = "constant"
    """Chooses how the learning rate changes after the warm-up. `linear` and `cosine` lower it towards zero at the end
    of the run."""
    warmup_steps: NonNegativeInt = 0
    """Raises the learning rate linearly to its peak over this many steps at the start of the run."""
    warmup_from: Share | None = None
    """Gives the first step this share of the peak learning rate, which is then reached on the step after the warm-up.
    Default: the first step has 1 / `warmup_steps` of it, and the warm-up's last step has all."""
    min_lr_ratio: Share = 0.0
    """Makes a `linear` or `cosine` schedule head for this share of the peak learning rate, and not for zero."""
    betas: Annotated[list[Beta], Field(min_length=2, max_length=2)] = [0.9, 0.999]
    """Sets AdamW's two betas: the decay rates of its running means of the gradient and of its square."""
    weight_decay: NonNegativeFloat = 0.0
    """Sets AdamW's weight decay, which applies to every parameter that trains."""
    max_grad_norm: PositiveFloat = 1.0
    """Clips the gradient to this norm before each update."""
    micro_batch_tokens: PositiveInt | None = None
    """Limits the tokens that one rank [packs](trainer.md#sequence-packing) into one forward pass; a longer sequence
    gets a pass of its own. With `cp`, a micro-batch has so many on each of its ranks. It does not change the gradient.
    Default: set by the [memory plan](memory.md), or 4096 on a CPU."""
    share_prefix: bool = True
    """Computes a prompt once for all the episodes of its group, where the model allows that."""
    compile: bool | None = None
    """Compiles each layer and the softmax with `torch.compile`, which makes the first step slower and the others
    [faster](trainer.md#speed). Default: set by the memory plan, and off on a CPU."""
    transformer_engine: bool = False
    """Gives the Megatron trainer [Transformer Engine's](trainer.md#transformer-engine) norms and dense linear layers.
    It needs GPUs, and that package in the trainer's environment."""
    gradient_checkpointing: bool | None = None
    """Saves memory by computing each layer's activations again in the backward pass. Default: as few layers as each
    micro-batch needs, by the memory plan."""
    offload: bool | None = None
    """Moves the trainer's weights and optimizer state to host memory between steps, which frees the GPU for
    generation. Default: set by the memory plan."""
    freeze_router: bool = False
    """Keeps the routers of an MoE model, which choose each token's experts, as they are. A dense model has none."""
    freeze_tower: bool = False
    """Keeps the [vision tower](images.md#the-tower) and its projector as they are in a run with images. They never
    train with LoRA, or without images."""
    routing_replay: bool = False
    """Sends each token of an MoE model to [the experts that the engine chose](trainer.md#routing-replay) for it. The
    router still weighs them, and learns."""
    lora_rank: NonNegativeInt = 0
    """Trains only [LoRA](trainer.md#lora) adapters of this rank. At 0, the whole model trains."""
    lora_alpha: PositiveFloat = 32.0
    """Scales the output of each LoRA adapter by `lora_alpha / lora_rank`."""
    lora_targets: list[Name] = []
    """Lists the layers that get a LoRA adapter, by the end of their names, such as `q_proj`. Default: all linear layers
    of the decoder, and its experts."""
    lora_experts: bool | None = None
    """Lets LoRA [adapt an MoE model's routed experts](trainer.md#lora-on-experts) too. Default: true, unless the run
    that is resumed started without."""
    timeout_s: Seconds = 1800.0
    """Allows the trainer this many seconds to start, and as many to answer each call."""

    @model_validator(mode="before")
    @classmethod
    def _least_ranks_by_default(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        ways = (given.get(key) for key in ("ep", "cp", "tp", "pp", "dp_replicate"))
        ep, cp, *others = (way if isinstance(way, int) and way > 0 else 1 for way in ways)
        return {"ranks": math.lcm(ep, cp) * math.prod(others)} | given


class EngineConfig(Section):
    """Chooses the inference backend, and the replicas to start or to use."""

    backend: Name = "builtin"
    """Chooses the [inference engine](engines.md): `builtin`, `sglang`, `vllm`, `megatron`, or your own as
    `module:Class`."""
    replicas: PositiveInt = 1
    """Sets how many inference servers to start. Each has a whole copy of the model."""
    tp: PositiveInt = 1
    """Sets the tensor-parallel size of each inference server: how many ranks share each layer."""
    dp: PositiveInt = 1
    """Sets the [data-parallel size](engines.md#layouts) of each vLLM or SGLang server: how many groups of `tp` ranks it
    has. Each group takes its own requests, and they share an MoE's experts. Default: `ep / tp`, and at least 1."""
    ep: PositiveInt = 1
    """Sets the [expert-parallel size](engines.md#layouts) of each vLLM or SGLang server: into how many sets its
    `tp x dp` ranks divide an MoE's experts. At 1, every rank has a slice of every expert."""
    quantization: Quantization | None = None
    """Makes vLLM or SGLang generate in [FP8](precision.md#fp8). The trainer keeps its precision, and quantises the
    weights as it publishes them."""
    python: Name | None = None
    """Names the Python interpreter that runs the inference servers. Its environment needs Pitstop installed. Default:
    the one that runs `pitstop`."""
    env: Variables = {}
    """Sets [environment variables](clusters.md#environment-variables) for the inference servers that Pitstop starts.
    They are not stored with the run. On the command line, set one as `engine.env.NAME=value`."""
    urls: list[Name] = []
    """Lists inference servers that are [already running](engines.md#attaching-to-running-servers), to use instead of
    starting any."""
    args: dict[str, Any] | list[str] = {}
    """Passes the [engine's own settings](engines.md) to each inference server. On the command line, set one as
    `engine.args.name=value`."""
    max_sequences: PositiveInt = 1024
    """Limits how many episodes each replica has at once, counting those that wait for a tool. More wait their turn."""
    timeout_s: Seconds = 1800.0
    """Allows an inference server this many seconds to start. One that has requests and makes no progress for as long
    counts as [lost](recovery.md). A request itself may take any time."""

    @model_validator(mode="before")
    @classmethod
    def _enough_ranks_by_default(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        tp, ep = given.get("tp", 1), given.get("ep", 1)
        return {"dp": ep // tp} | given if isinstance(tp, int) and isinstance(ep, int) and ep > tp > 0 else given

    @property
    def layout(self) -> ReplicaLayout:
        return ReplicaLayout(self.tp, self.dp, self.ep)


class TeacherConfig(EngineConfig):
    """Names the teacher in distillation, and the servers that run it."""

    model: Name | None = None
    """Names the teacher for [distillation](algorithms.md#distillation), as a hub name or a folder. It must have the
    student's tokenizer. The weights of its servers are never changed."""


class RefitConfig(Section):
    """Says how new weights get from the trainer to the engines."""

    transport: Name = "auto"
    """Chooses how new weights [travel](refit.md#transports) from the trainer to the engines: `shm`, `cuda_ipc`, `nixl`,
    `collective`, `disk`, or your own as `module:Class`. `auto` chooses by where they run."""
    mode: Literal["auto", "staged", "streamed"] = "auto"
    """Chooses [when new weights travel](refit.md#modes). `staged` fetches them while the engines generate, into extra
    memory. `streamed` needs little memory, and pauses generation for the whole transfer. `auto` stages if there is
    room."""
    in_flight: InFlight = "recompute"
    """Chooses what a refit does to the KV cache of [running requests](refit.md#requests-in-flight). `recompute` fills
    it again with the new weights. `keep` lets them go on with it, which loses far less generation time."""
    lora: Literal["auto", "adapter", "merged"] = "auto"
    """Chooses what a refit sends of a [LoRA](trainer.md#how-the-engines-get-the-adapter) run: only the `adapter`, or
    the whole model with the adapter `merged` in and rounded. `auto` sends the adapter wherever the engines take one."""
    delta: Literal["auto", "on", "off"] = "auto"
    """Chooses whether a refit sends [only the weights that changed](refit.md#deltas) (`on`), all weights (`off`), or
    whichever is faster (`auto`)."""
    relay: bool = True
    """Lets replicas [pass new weights on](refit.md#relay) to each other, so that the trainer sends them only once."""
    stage_on_host: bool | None = None
    """Has the engines [stage](refit.md#modes) new weights in pinned host memory, which leaves their GPUs to the cache
    and makes the pause longer. Default: set by the memory plan."""
    nixl_plugin: Name = "UCX"
    """Names the plugin through which the `nixl` transport moves bytes, such as `LIBFABRIC` for AWS's EFA."""
    bucket_mb: PositiveFloat = 256.0
    """Limits the size, in MiB, of the buckets in which new weights are fetched and verified."""
    folder: Name | None = None
    """Names the folder in which the `disk` transport stores versions of the weights. Default: `<out>/published`."""
    keep: PositiveInt = 2
    """Sets how many of the newest versions of the weights the `disk` transport keeps."""
    timeout_s: Seconds = 300.0
    """Limits each phase of a refit, such as fetching the weights or writing them, to this many seconds."""


class ClusterConfig(Section):
    """Says where the workers run, and what happens when one is lost."""

    launcher: Name = "local"
    """Chooses where the run's processes start: `local` on this machine, `ray` on a [Ray cluster](clusters.md), or by
    your own launcher as `module:Class`."""
    colocate: bool | None = None
    """Puts the engines on the trainer's GPUs, and frees their memory while it trains. Default: set by the memory plan
    if the two have to share a GPU, and otherwise off."""
    gpu_memory_gib: Annotated[float, Field(gt=0, le=1e6)] | None = None
    """Sets how many GiB of each GPU the [memory plan](memory.md) may use. Default: what is free when the run starts."""
    oversubscribe: bool = False
    """Lets the trainer have more ranks than this machine has GPUs, to prove a layout
    [on one card](clusters.md#several-ranks-on-one-gpu). The ranks then talk through sockets, which is slow."""
    restarts: NonNegativeInt = 3
    """Limits how many times each replica, and the trainer, is [restarted](recovery.md) after it is lost. Each count
    starts again after 20 steps without a loss."""
    patience_s: Seconds = 60.0
    """Counts a replica or the trainer as lost once it has not answered a health check for this many seconds. The run
    waits as long for a lost server to come back, or for a spare node."""


class Config(Section):
    """Holds every setting of a run."""

    model: Name
    """Names the model to train, as a Hugging Face hub name or a folder. A model that needs `trust_remote_code` is not
    run."""
    tokenizer: Name | None = None
    """Takes the tokenizer and its chat template from another model with the same vocabulary, such as a base model's
    instruct version. Saved models get it too. Default: that of `model`."""
    out: Name
    """Names the folder for the run's metrics, checkpoints and final model. If it holds this run already, the run
    resumes; it must not hold another. Default: `runs/<config's name>`."""
    steps: PositiveInt = 100
    """Sets the length of the run. Each step samples one batch of episodes and learns from it. Default: as many as
    `epochs` needs, or else 100, or one epoch of `sft`."""
    epochs: Annotated[float, Field(gt=0, le=1e6)] | None = None
    """Sets the length of the run in passes over `data.train`, rounded up to a whole step. If `steps` is given too, the
    shorter length holds."""
    seed: Annotated[int, Field(ge=0, lt=2**31)] = 0
    """Seeds the order of the tasks, the sampling and the trainer's random numbers."""
    checkpoint_every: NonNegativeInt = 50
    """Writes a [checkpoint](recovery.md#checkpoints) every so many steps, and after the last. At 0, the run writes one
    only when a signal or an error ends it."""
    keep_checkpoints: PositiveInt = 3
    """Sets how many of the newest checkpoints are kept. Older ones are deleted."""
    trackers: list[Literal["tensorboard", "wandb"]] = []
    """Sends the metrics to [TensorBoard or Weights & Biases](training.md#tensorboard-and-weights--biases), as well as
    to the run's folder."""
    device: Literal["auto", "cpu", "cuda"] = "auto"
    """Chooses whether the trainer and the engines run on CPUs or on GPUs. `auto` takes `cuda` if there is a GPU."""
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = "auto"
    """Sets the precision in which the trainer and the engines compute, and in which the model is saved. `auto` is
    `float32` on a CPU and `bfloat16` on a GPU. The trainer's master weights are always float32. `float16`
    [scales the loss](precision.md#float16)."""
    data: DataConfig
    reward: RewardConfig = RewardConfig()
    reward_model: RewardModelConfig = RewardModelConfig()
    judge: JudgeConfig = JudgeConfig()
    rollout: RolloutConfig = RolloutConfig()
    eval: EvalConfig = EvalConfig()
    environment: EnvironmentConfig = EnvironmentConfig()
    algorithm: AlgorithmConfig = AlgorithmConfig()
    trainer: TrainerConfig = TrainerConfig()
    engine: EngineConfig = EngineConfig()
    teacher: TeacherConfig = TeacherConfig()
    refit: RefitConfig = RefitConfig()
    cluster: ClusterConfig = ClusterConfig()

    @property
    def trains_tower(self) -> bool:
        return self.data.images and not (self.trainer.freeze_tower or self.trainer.lora_rank)

    @property
    def generates(self) -> bool:
        """Says whether the run has engines that sample its episodes. With `sft`, they are in its data."""
        return self.algorithm.name != "sft"

    @model_validator(mode="before")
    @classmethod
    def _defaults_of_sft(cls, given: Any) -> Any:
        match given:
            case {"algorithm": {"name": "sft"}}:
                trainer = given.get("trainer")
                lr = 2e-4 if isinstance(trainer, dict) and trainer.get("lora_rank") else 2e-5
                defaults: dict[str, Any] = {
                    "reward": {"functions": []},
                    "rollout": {"samples": 1},
                    "trainer": {"lr": lr},
                }
                sections = {name: section for name in defaults if isinstance(section := given.get(name, {}), dict)}
                length = {} if "steps" in given else {"epochs": 1.0}
                return length | given | {name: defaults[name] | section for name, section in sections.items()}
        return given

    @model_validator(mode="before")
    @classmethod
    def _tasks_of_a_taskset(cls, given: Any) -> Any:
        match given:  # the whole taskset would include any validation tasks
            case {"environment": {"verifiers": str()}} if isinstance(data := given.get("data", {}), dict):
                return given if data.get("eval") else given | {"data": {"train": TASKSET} | data}
        return given

    @model_validator(mode="before")
    @classmethod
    def _no_reward_by_default_where_something_else_teaches(cls, given: Any) -> Any:
        match given:
            case {"algorithm": {"name": "distill"}} | {
                "environment": {"function": str()}
                | {"agent": str()}
                | {"command": str() | list()}
                | {"verifiers": str()}
            }:
                if isinstance(reward := given.get("reward") or {}, dict) and "weights" not in reward:
                    return given | {"reward": {"functions": []} | reward}
        return given

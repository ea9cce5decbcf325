"""Holds one step's examples, and turns the verbs of a run into calls to the trainer."""

import itertools
import math
import statistics
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from msgspec.structs import replace

from pitstop.algorithms.credit import AdvantageEstimator, shaped
from pitstop.algorithms.losses import EPISODE_REDUCTIONS, IMPORTANCE_REDUCTIONS, LOSSES, episode_log_ratio, mismatch
from pitstop.algorithms.objective import Objective, lr_factor, needs_all, token_weights
from pitstop.algorithms.registry import algorithm_of, has_kl_in_reward, loss_of, roles_of, with_loss_of
from pitstop.config.schema import Config
from pitstop.controller.logprob_check import Gap, LogprobCheck, check_versions
from pitstop.controller.token_metrics import token_metrics
from pitstop.errors import InputError
from pitstop.messages import LossSpec, Role, Scaling
from pitstop.protocols import Trainer
from pitstop.rollout.episode import Group
from pitstop.tasks.episode import Episode
from pitstop.trajectory import Example
from pitstop.user_code import load_function

Advantages = Iterable[Any] | Mapping[Episode, Any]  # for each episode, a number or one for each sampled token
LossChoice = str | Callable[..., Any] | None


class TrainStep:
    """Learns from the episodes of one step, and remembers what the trainer's models have said of each.

    `Run` documents the verbs. If a step is cut short while `moved` is false, the trainer's state is that of the step
    before.
    """

    def __init__(
        self,
        config: Config,
        trainer: Trainer,
        number: int,
        logprob_check: LogprobCheck | None,
        rollouts: Iterable[Sequence[Group]] = (),
    ) -> None:
        """`rollouts` are those that the step before has handed over. Episodes that no engine sampled need no check."""
        self.config, self.number = config, number
        self._rollouts = list(rollouts)  # the groups of each
        self._learned: dict[Episode, None] = {}  # a set in order
        self.examples: dict[Episode, Example] = {}
        self.norms: dict[Role, list[float]] = {"policy": [], "value": []}  # not finite where an update was skipped
        self.moved = False
        self.has_gradient: set[Role] = set()  # the models that wait for an `optim_step`
        self._trainer, self._logprob_check = trainer, logprob_check
        self._gap: Gap | None = None
        self._lr: float | None = None
        self._clipped = self._clippable = 0  # tokens, over all updates with a built-in loss
        self._mismatched: dict[Example, bool] = {}  # by `algorithm.mask_mismatch`
        self._scalings: list[tuple[Role, Scaling]] = []  # of each update in float16

    @property
    def groups(self) -> list[Group]:
        return [group for groups in self._rollouts for group in groups]

    def add(self, groups: Sequence[Group]) -> None:
        """Counts a rollout's groups as this step's, whether or not it learns from them."""
        self._rollouts.append([list(group) for group in groups if group])  # the caller may change its own lists
        self._examples_of(itertools.chain(*groups))

    def counted(self) -> dict[Episode, Example]:
        """Returns the episodes of this step's rollouts, and any earlier ones that it has learned from."""
        episodes = list(itertools.chain(*self.groups, self._learned))
        return dict(zip(episodes, self._examples_of(episodes), strict=True))

    def hand_over(self) -> list[Sequence[Group]]:
        """Removes and returns the rollouts that were made ahead of need.

        Those are the ones that the next step may still learn from, where this step has learned only from others.
        """
        if not self._learned or self.number >= self.config.steps:
            return []
        oldest = self.number - self.config.algorithm.max_staleness
        kept: list[Sequence[Group]] = []
        ahead: list[Sequence[Group]] = []
        for groups in self._rollouts:
            is_ahead = all(
                episode not in self._learned and min(episode.distinct_versions) >= oldest
                for episode in itertools.chain(*groups)
            )
            (ahead if is_ahead else kept).append(groups)
        self._rollouts = kept
        return ahead

    async def advantages(self, groups: Sequence[Group]) -> dict[Episode, Any]:
        groups = [group for group in groups if group]
        episodes = [episode for group in groups for episode in group]
        examples = self._examples_of(episodes)
        for role in roles_of(self.config):
            if role != "policy":
                await self.forward(episodes, role)
        inputs = [array for example in examples for array in (example.reference, example.values)]
        if has_kl_in_reward(self.config):
            await self._find_old(examples)
            inputs += [example.old for example in examples]
        if all(map(_finite, inputs)):
            for example in examples:  # a group that no reward applies to keeps these, and so teaches nothing
                example.advantages, example.returns = 0.0, example.values
            for episode, example in zip(episodes, examples, strict=True):
                example.reward = shaped(episode.reward, episode.stopped, self.config.algorithm)
            scored = [group for group in groups if not all(episode.unscored for episode in group)]
            AdvantageEstimator(self.config)([self._examples_of(group) for group in scored])
        else:  # advantages may be normalised over the batch, so none is sound
            for example in examples:
                example.advantages = math.nan
                if example.values is not None:
                    example.returns = np.full_like(example.values, math.nan)
        return {episode: self.examples[episode].advantages for episode in episodes}

    async def forward(self, episodes: Iterable[Episode], model: Role = "policy") -> list[np.ndarray]:
        self._check_model(model, roles_of(self.config))
        return await self._forward(self._examples_of(episodes), model)

    async def forward_backward(
        self,
        episodes: Iterable[Episode],
        advantages: Advantages | None = None,
        loss: LossChoice = None,
        model: Role = "policy",
    ) -> None:
        self._check_model(model, self._trained_roles)
        config, function = _chosen(self.config, loss)
        examples = self._examples_of(episodes := list(episodes))
        for episode in episodes if self._logprob_check else ():
            check_versions(self.number, episode.replica, episode.distinct_versions, config.algorithm.max_staleness)
        masked = await self._masked(episodes) if model == "policy" else set()
        lengths = [0 if example in masked else example.sampled_count for example in examples]
        weights = token_weights(lengths, algorithm_of(config).average, config.rollout.max_tokens)
        for example, weight in zip(examples, weights, strict=True):
            example.weight = weight
        if model == "policy":
            self._set_advantages(episodes, advantages)
            spec = replace(loss_of(config), kl=loss_of(self.config).kl)
            spec = replace(spec, dual_clip=None) if function else spec
            await self._learn_policy([example for example in examples if example.weight], spec, function)
        elif any(example.returns is None for example in examples):
            raise InputError("the value model learns the returns that `run.advantages(groups)` computes; call it first")
        else:
            await self._trainer.forward_backward(examples, loss_of(config), model)
        self.has_gradient.add(model)
        self._learned |= dict.fromkeys(episodes)

    async def optim_step(self, lr: float | None = None, model: Role = "policy") -> float:
        self._check_model(model, self._trained_roles)
        if model not in self.has_gradient:
            raise InputError(f"the {model} model has no gradient to apply; call `forward_backward` before `optim_step`")
        lr = self._scheduled_lr(model) if lr is None else float(lr)
        if not 0 <= lr < math.inf:
            raise InputError(f"a learning rate must be finite and at least 0, not {lr}")
        if self._logprob_check and self._gap is None:
            logprobs = {episode: example.old for episode, example in self.counted().items()}
            self._gap = await self._logprob_check.check(self.number, logprobs)
        had_moved, self.moved = self.moved, True  # a call that fails may have been carried out
        norm = await self._trainer.optim_step(lr, model)
        self.moved = had_moved or math.isfinite(norm)
        self.has_gradient.remove(model)
        self.norms[model].append(norm)
        if self.config.dtype == "float16":
            self._scalings.append((model, self._trainer.scaling(model)))
        if model == "policy":
            self._lr = lr
        return norm

    def update_metrics(self) -> dict[str, float]:
        """Returns the metrics of the optimizer's updates so far."""
        applied = list(filter(math.isfinite, self.norms["policy"]))
        metrics = {
            "grad_norm": statistics.fmean(applied) if applied else None,
            "updates/skipped": sum(not math.isfinite(norm) for norms in self.norms.values() for norm in norms),
            "updates/repeated": sum(each.repeats for _, each in self._scalings) if self._scalings else None,
            **{
                "value/loss_scale" if role == "value" else "loss_scale": each.loss_scale
                for role, each in self._scalings
            },
            "lr": self._lr,
        }
        return {name: value for name, value in metrics.items() if value is not None}

    def metrics(self) -> dict[str, float]:
        """Returns the metrics of all that the step has done so far."""
        has_teacher, examples = algorithm_of(self.config).teacher, self.counted()
        silent = [
            not (has_teacher or any(np.any(examples[episode].advantages) for episode in group)) for group in self.groups
        ]
        metrics = {
            **self.update_metrics(),
            "clip/fraction": self._clipped / self._clippable if self._clippable else None,
            "episode/mismatched": statistics.fmean(self._mismatched.values()) if self._mismatched else None,
            "logprob_gap/max": None if self._gap is None else self._gap.max,
            "logprob_gap/mean": None if self._gap is None else self._gap.mean,
            "groups/tied": statistics.fmean(silent) if silent else None,
            **token_metrics(list(examples.values()), "teacher" if has_teacher else "reference"),
        }
        return {name: value for name, value in metrics.items() if value is not None}

    async def _masked(self, episodes: list[Episode]) -> set[Example]:
        """Returns the examples that are left out of the policy's loss."""
        settings, examples = self.config.algorithm, self._examples_of(episodes)
        masked = {self.examples[episode] for episode in episodes if settings.mask_truncated and not episode.stopped}
        if limit := settings.mask_mismatch:
            await self._find_old(examples)
            self._mismatched |= {
                each: each.old is not None and mismatch(each.old, each.logprobs) > limit for each in examples
            }
            masked |= {example for example in examples if self._mismatched[example]}
        return masked

    async def _learn_policy(self, examples: list[Example], loss: LossSpec, function: Callable[..., Any] | None) -> None:
        built_in = not function and loss.name in LOSSES
        self._clippable += sum(example.sampled_count for example in examples) if built_in else 0
        if not (function or needs_all(loss)):
            examples = [example for example in examples if np.any(example.advantages)]
        if "reference" in roles_of(self.config):
            await self._forward([example for example in examples if example.reference is None], "reference")
        if self.norms["policy"]:
            await self._prepare_ratios(examples, None if function else EPISODE_REDUCTIONS.get(loss.name))
        if reduction := IMPORTANCE_REDUCTIONS.get(loss.importance):
            await self._prepare_importance([example for example in examples if len(example.segments) > 1], reduction)
        if function:  # it cannot travel to the trainer, so its gradient does
            objective = Objective(replace(loss, entropy=0.0), function)
            linear = list(map(objective.linearised, examples, await self._forward(examples, "policy")))
            with_bonus = LossSpec("linear", temperature=loss.temperature, entropy=loss.entropy)
            await self._trainer.forward_backward(linear, with_bonus, "policy")
        else:
            if not self.norms["policy"]:  # the trainer takes the logprobs that it computes for the old ones
                for example in examples:
                    example.old = None
            self._remember(examples, await self._trainer.forward_backward(examples, loss, "policy"), "policy")
            if built_in and self.norms["policy"]:  # until then every ratio is 1
                count = Objective(loss).clipped_tokens
                self._clipped += sum(count(each, each.latest) for each in examples if each.latest is not None)

    async def _prepare_importance(self, split: list[Example], reduction: str) -> None:
        """Gives each episode of several segments the one importance weight that its segments share."""
        await self._find_old(split)
        for example in split:
            assert example.old is not None
            example.sampling_log_ratio = episode_log_ratio(example.old, example.logprobs, reduction)

    async def _prepare_ratios(self, examples: list[Example], reduction: str | None) -> None:
        """Gives each example what its ratio needs, now that the policy has moved."""
        for example in examples:
            if example.old is None:
                example.old = example.logprobs
        # An episode's segments may fall into different micro-batches and ranks, so its one ratio takes a pass ahead.
        split = [example for example in examples if reduction and len(example.segments) > 1]
        for example, logprobs in zip(split, await self._forward(split, "policy"), strict=True):
            assert reduction and example.old is not None
            example.log_ratio = episode_log_ratio(logprobs, example.old, reduction)

    async def _find_old(self, examples: list[Example]) -> None:
        """Computes the logprobs before the step's first update where they are missing, unless it is too late."""
        if not self.norms["policy"]:
            await self._forward([example for example in examples if example.old is None], "policy")

    async def _forward(self, examples: list[Example], role: Role) -> list[np.ndarray]:
        outputs = await self._trainer.forward(examples, role, self.config.rollout.temperature) if examples else []
        self._remember(examples, outputs, role)
        return outputs

    def _remember(self, examples: list[Example], outputs: list[np.ndarray], role: Role) -> None:
        field = {"policy": "latest" if self.norms["policy"] else "old", "value": "values"}.get(role, role)
        for example, output in zip(examples, outputs, strict=True):
            setattr(example, field, output)

    def _examples_of(self, episodes: Iterable[Episode]) -> list[Example]:
        found = []
        for episode in episodes:
            if not isinstance(episode, Episode):
                raise InputError(
                    f"expected an episode from `run.rollout`, and got {type(episode).__name__}. That returns a list of "
                    "groups, each a list of episodes"
                )
            if episode not in self.examples:
                self.examples[episode] = episode.example()
            found.append(self.examples[episode])
        return found

    def _set_advantages(self, episodes: list[Episode], advantages: Advantages | None) -> None:
        if advantages is None:
            raise InputError("`forward_backward` needs advantages; `await run.advantages(groups)` gives the config's")
        if len(set(episodes)) < len(episodes):
            raise InputError("`forward_backward` got the same episode twice; to count it more, scale its advantage")
        given = [advantages.get(each) for each in episodes] if isinstance(advantages, Mapping) else list(advantages)
        if len(given) != len(episodes):
            raise InputError(f"`forward_backward` got {len(given)} advantages for {len(episodes)} episodes")
        for place, (episode, advantage) in enumerate(zip(episodes, given, strict=True)):
            example = self.examples[episode]
            if advantage is not example.advantages:  # or else `advantages` computed it, and a NaN skips the update
                example.advantages = _checked(advantage, example.sampled_count, place)

    def _scheduled_lr(self, model: Role) -> float:
        config, step = self.config, min(self.number, self.config.steps)
        if model == "value":
            return config.algorithm.value_lr * lr_factor(step, config.steps, config.trainer)
        step = max(1, step - config.algorithm.value_warmup_steps)  # the policy's schedule starts with its first update
        return config.trainer.lr * lr_factor(step, config.steps, config.trainer)

    @property
    def _trained_roles(self) -> list[Role]:
        return [role for role in roles_of(self.config) if role != "reference"]

    def _check_model(self, model: Role, choices: Sequence[Role]) -> None:
        if model not in choices:
            raise InputError(
                f"model={model!r} is not among this call's choices, {', '.join(map(repr, choices))}. A run has a "
                "reference model, which never learns, if algorithm.kl is set, and a value model with ppo"
            )


def _chosen(config: Config, loss: LossChoice) -> tuple[Config, Callable[..., Any] | None]:
    """Returns the config with the chosen loss, and the user's function if that is the choice."""
    if loss is None or callable(loss):
        return config, loss
    if isinstance(loss, str) and ":" in loss:
        return config, load_function(loss, "loss")
    return with_loss_of(config, loss), None


def _checked(advantage: Any, tokens: int, place: int) -> float | np.ndarray:
    """Returns a user's advantage as a number, or as an array with one for each sampled token."""
    try:
        values = np.asarray(advantage).astype(float)
    except (TypeError, ValueError, RuntimeError):
        values = np.array(math.nan)
    if values.shape not in ((), (tokens,)) or not _finite(values):
        raise InputError(
            f"the advantage of episode {place} is {advantage!r:.80}; it must be a finite number, or one for each of "
            f"its {tokens} sampled tokens"
        )
    return values if values.ndim else float(values)


def _finite(array: np.ndarray | None) -> bool:
    return array is None or bool(np.isfinite(array).all())

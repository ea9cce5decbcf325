"""Turns a batch's rewards into an advantage for each sampled token."""

from collections.abc import Sequence
from dataclasses import dataclass

from pitstop.algorithms.advantages import gae, overlong_penalty, whitened
from pitstop.algorithms.custom import own_advantage
from pitstop.algorithms.registry import algorithm_of
from pitstop.config.schema import Config


@dataclass(frozen=True)
class Outcome:
    """Of one episode. Each list is empty, or has a value for each sampled token."""

    reward: float
    longest_turn: int
    logprobs: Sequence[float]  # as sampled
    reference: Sequence[float] = ()
    values: Sequence[float] = ()


@dataclass(frozen=True)
class Credit:
    advantages: list[float]
    returns: list[float]  # empty without a value model


class Assessor:
    def __init__(self, config: Config) -> None:
        self._settings, self._algorithm, self._limit = config.algorithm, algorithm_of(config), config.rollout.max_tokens
        own = self._settings.advantage
        self._advantage = own_advantage(own) if own else self._algorithm.advantage

    def __call__(self, groups: Sequence[Sequence[Outcome]]) -> list[Credit]:
        """For each episode, one group after another."""
        if self._advantage is None:
            return self._by_token([outcome for group in groups for outcome in group])
        return [
            Credit([advantage] * len(outcome.logprobs), [])
            for group in groups
            for outcome, advantage in zip(group, self._advantage([sum(self._rewards(o)) for o in group]), strict=True)
        ]

    def _by_token(self, outcomes: Sequence[Outcome]) -> list[Credit]:
        """Without a value model, GAE at lambda 1 is the discounted return."""
        lam = self._settings.gae_lambda if self._algorithm.critic else 1
        raw = [gae(self._rewards(o), o.values or [0.0] * len(o.logprobs), self._settings.gamma, lam) for o in outcomes]
        return [
            Credit(advantages, [a + value for a, value in zip(before, outcome.values, strict=False)])
            for outcome, before, advantages in zip(outcomes, raw, whitened(raw) if raw else [], strict=True)
        ]

    def _rewards(self, outcome: Outcome) -> list[float]:
        """For each token. The episode's own comes with the last."""
        rewards = [0.0] * len(outcome.logprobs)
        if self._algorithm.kl_in_reward and (kl := self._settings.kl):
            rewards = [kl * (theirs - ours) for ours, theirs in zip(outcome.logprobs, outcome.reference, strict=True)]
        margin = round(self._algorithm.overlong_share * self._limit)
        rewards[-1] += outcome.reward + overlong_penalty(outcome.longest_turn, self._limit, margin)
        return rewards

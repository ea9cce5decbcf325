"""Turns a batch's rewards into an advantage for each sampled token."""

from collections.abc import Sequence
from dataclasses import dataclass

from pitstop.algorithms.advantages import gae, overlong_penalty, whitened
from pitstop.algorithms.custom import custom_advantage
from pitstop.algorithms.registry import algorithm_of
from pitstop.config.schema import Config


@dataclass(frozen=True)
class Outcome:
    """Holds what one episode's advantages are computed from.

    Each list is empty, or has a value for each sampled token.
    """

    reward: float
    longest_turn: int
    logprobs: Sequence[float]  # as sampled
    reference: Sequence[float] = ()
    values: Sequence[float] = ()


@dataclass(frozen=True)
class Credit:
    """Holds the advantage and the return of each sampled token of one episode."""

    advantages: list[float]
    returns: list[float]  # empty without a value model


class AdvantageEstimator:
    """Computes a batch's advantages as the configured algorithm does: within each group, or by GAE for each token."""

    def __init__(self, config: Config) -> None:
        self._settings, self._algorithm = config.algorithm, algorithm_of(config)
        self._max_tokens = config.rollout.max_tokens
        custom = self._settings.advantage
        self._advantage = custom_advantage(custom) if custom else self._algorithm.advantage

    def __call__(self, groups: Sequence[Sequence[Outcome]]) -> list[Credit]:
        """Returns the credit of each episode, one group after another."""
        if self._advantage is None:
            return self._by_token([outcome for group in groups for outcome in group])
        credits = []
        for group in groups:
            advantages = self._advantage([sum(self._rewards(outcome)) for outcome in group])
            for outcome, advantage in zip(group, advantages, strict=True):
                credits.append(Credit([advantage] * len(outcome.logprobs), []))
        return credits

    def _by_token(self, outcomes: Sequence[Outcome]) -> list[Credit]:
        """Computes whitened GAE. Without a value model it uses lambda 1, which gives the discounted return."""
        lam = self._settings.gae_lambda if self._algorithm.critic else 1
        raw = [gae(self._rewards(o), o.values or [0.0] * len(o.logprobs), self._settings.gamma, lam) for o in outcomes]
        return [
            Credit(advantages, [a + value for a, value in zip(before, outcome.values, strict=False)])
            for outcome, before, advantages in zip(outcomes, raw, whitened(raw) if raw else [], strict=True)
        ]

    def _rewards(self, outcome: Outcome) -> list[float]:
        """Returns a reward for each token: any KL penalty, and on the last token the episode's own reward."""
        rewards = [0.0] * len(outcome.logprobs)
        if self._algorithm.kl_in_reward and (kl := self._settings.kl):
            rewards = [kl * (theirs - ours) for ours, theirs in zip(outcome.logprobs, outcome.reference, strict=True)]
        margin = round(self._algorithm.overlong_share * self._max_tokens)
        rewards[-1] += outcome.reward + overlong_penalty(outcome.longest_turn, self._max_tokens, margin)
        return rewards

"""Compares the trainer's logprobs with each replica's on every step, and stops the run if they differ too much.

That finds what digests of the weights cannot: a wrong mapping of tensors, or a stale cache.
"""

import asyncio
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from pitstop.concurrency import cancel, together
from pitstop.config.schema import Config
from pitstop.controller.gap_cause import GapExaminer
from pitstop.errors import LogprobGapError, WorkerError
from pitstop.fleet.pool import Fleet
from pitstop.fleet.replica import Replica
from pitstop.images import Image
from pitstop.messages import GenerateRequest, SamplingParams
from pitstop.protocols import Trainer
from pitstop.tasks.episode import Episode
from pitstop.trajectory import Example, Trajectory, joined

# Limits on the mean over a step's tokens, at temperature 1. In half precision, a sound run's mean depends on its model.
_FLOAT32_LIMIT = 1e-3
# By the engines' quantization: the limit while there is no baseline, and the lowest and the highest after that. A sound
# random 8B model has 0.06 in half precision and 0.57 in FP8, and other weights give more than 1.
_LIMITS = {None: (0.25, 0.05, 0.5), "fp8": (0.9, 0.2, 0.9)}
_JUMP = 4  # times the baseline
_OUTLIER = 4.0  # one token can be this far off in a sound run, as when a router's choice flips
_ENOUGH = 64  # tokens of a replica, so that one outlier does not decide
_EXAMINED = 4  # of the replicas that fail
_PROBE_PROMPT, _PROBE_SAMPLES, _PROBE_TOKENS = 32, 8, 8


@dataclass(frozen=True)
class Gap:
    """Sums the logprob differences on tokens that are wholly of the trainer's version, and that it could score."""

    tokens: int = 0
    total: float = 0.0
    max: float = 0.0

    @classmethod
    def of(cls, ours: np.ndarray, theirs: np.ndarray, versions: np.ndarray, version: int) -> Self:
        gaps = np.abs(np.subtract(ours, theirs, dtype=float))[np.equal(versions, version) & np.isfinite(ours)]
        return cls(len(gaps), float(gaps.sum()), float(gaps.max(initial=0)))

    @property
    def mean(self) -> float:
        return self.total / self.tokens if self.tokens else 0.0

    def __add__(self, other: Self) -> Self:
        return type(self)(self.tokens + other.tokens, self.total + other.total, max(self.max, other.max))


class _Judged(NamedTuple):
    """Pairs the gap of an episode, or of a probe, with its tokens."""

    gap: Gap
    segments: Sequence[Trajectory]


def _total(judged: Iterable[_Judged]) -> Gap:
    return sum((each.gap for each in judged), Gap())


class Baseline:
    """Remembers the highest mean gap of the run's earlier steps, which is what rounding alone has been seen to give."""

    def __init__(self, earlier: Iterable[float] = ()) -> None:
        self.highest = max(earlier, default=0.0)

    def add(self, gap: Gap) -> None:
        self.highest = max(self.highest, gap.mean)


def gap_tolerance(config: Config, engine_dtypes: Iterable[str], baseline: Baseline, tokens: int) -> float:
    """Returns the largest mean gap over so many tokens that passes."""
    if config.algorithm.max_logprob_gap:
        return config.algorithm.max_logprob_gap
    sharpening = 1 / min(1, config.rollout.temperature)
    if all(dtype in ("float32", "float") for dtype in (config.dtype, *engine_dtypes)):
        return _FLOAT32_LIMIT * sharpening
    first, lowest, highest = (limit * sharpening for limit in _LIMITS[config.engine.quantization])
    limit = min(max(_JUMP * baseline.highest, lowest), highest) if baseline.highest else first
    return limit + min(_OUTLIER / tokens, limit)


class LogprobCheck:
    """Checks each step of a run, for each replica that sampled some of its batch.

    The logprobs that training computes anyway are usually enough. But it skips groups without signal, which is what a
    broken replica would give, and where generation runs ahead a batch may have no token of the trainer's version. So
    each replica is then also sent a short probe after each refit, before new prompts can fill its queue.
    """

    def __init__(
        self,
        config: Config,
        trainer: Trainer,
        fleet: Fleet,
        prompt: list[int],
        baseline: Baseline,
        images: Sequence[Image] = (),
    ) -> None:
        self._config, self._trainer, self._fleet, self._baseline = config, trainer, fleet, baseline
        params = SamplingParams.of(config.rollout, routing=config.trainer.routing_replay).limited_to(_PROBE_TOKENS)
        tokens = np.array(prompt if images else prompt[:_PROBE_PROMPT])
        self._request = GenerateRequest(tokens, [*range(_PROBE_SAMPLES)], params, last_turn=True, images=list(images))
        self._probes: dict[str, asyncio.Task[list[Trajectory]]] = {}

    async def probe(self) -> None:
        """Sends the probes, and does not wait for them. Call it once the replicas serve a new version."""
        await self.close()
        probed = self._fleet.replicas if self._config.algorithm.max_staleness else ()
        self._probes = {replica.name: asyncio.create_task(self._ask(replica)) for replica in probed}

    async def close(self) -> None:
        await cancel(*self._probes.values())
        self._probes = {}

    async def check(self, step: int, episodes: Mapping[Episode, np.ndarray | None]) -> Gap:
        """Checks each replica, and returns the gap over all of them.

        Call it before the step's first update, with the trainer's logprobs of each episode that it has seen.
        """
        version = step - 1
        judged: dict[str, list[_Judged]] = {episode.replica: [] for episode in episodes}
        for episode, ours in episodes.items():
            check_versions(step, episode.replica, episode.distinct_versions, self._config.algorithm.max_staleness)
            if ours is not None:
                gap = Gap.of(ours, episode.logprobs, self._versions(episode.segments), version)
                judged[episode.replica].append(_Judged(gap, episode.segments))
        unknown = [episode for episode, ours in episodes.items() if ours is None]
        extra = [
            (name, trajectory)
            for name, some in judged.items()
            for trajectory in await self._more_to_score(step, name, _total(some).tokens, unknown)
        ]
        examples = [Example([trajectory]) for _, trajectory in extra]
        scores = await self._trainer.forward(examples, "policy", self._request.params.temperature) if extra else []
        for (name, trajectory), ours in zip(extra, scores, strict=True):
            gap = Gap.of(ours, trajectory.logprobs, self._versions([trajectory]), version)
            judged[name].append(_Judged(gap, [trajectory]))
        gaps = {name: _total(some) for name, some in judged.items()}
        # A replica that was lost after sampling only stale tokens has nothing left to prove.
        if failed := [name for name, gap in gaps.items() if gap.tokens and not gap.mean <= self._tolerance(gap)]:
            examiner = GapExaminer(self._trainer, self._config.model, version)
            failures = await together(self._failure(step, name, judged[name], examiner) for name in failed[:_EXAMINED])
            others = [f"The check also failed on {', '.join(failed[_EXAMINED:])}."] if failed[_EXAMINED:] else []
            advice = "If the gap is expected, raise algorithm.max_logprob_gap."
            raise LogprobGapError("\n".join([*failures, *others, advice]))
        pooled = sum(gaps.values(), Gap())
        self._baseline.add(pooled)
        return pooled

    def _versions(self, segments: Sequence[Trajectory]) -> np.ndarray:
        """Returns the oldest version that had a part in each token. The trainer can reproduce only its own."""
        if self._config.trainer.routing_replay:  # each token keeps its experts, though newer weights read it again
            return joined([np.repeat(segment.versions[:1], segment.sampled_count) for segment in segments])
        keeps = self._config.refit.in_flight == "keep"
        return joined([segment.first_versions if keeps else segment.versions for segment in segments])

    def _tolerance(self, gap: Gap) -> float:
        return gap_tolerance(self._config, self._fleet.dtypes, self._baseline, gap.tokens)

    async def _failure(self, step: int, name: str, judged: Sequence[_Judged], examiner: GapExaminer) -> str:
        """Describes a replica's gap, and its cause as far as the samples with the largest gaps show it."""
        gap, tolerance = _total(judged), self._tolerance(_total(judged))
        worst = sorted((each for each in judged if each.gap.tokens), key=lambda each: -each.gap.mean)
        failing = [segment for each in worst for segment in each.segments if segment.spans]
        cause = "It has left the run, so it cannot be examined."
        if replica := next((each for each in self._fleet.replicas if each.name == name), None):
            cause = await examiner.cause(replica, failing, tolerance)
        return (
            f"step {step}: {name}'s logprobs differ from the trainer's by {gap.mean:.3g} on average "
            f"(at most {gap.max:.3g}, over {gap.tokens} tokens), past the tolerance of {tolerance:.3g}.\n{cause}"
        )

    async def _more_to_score(self, step: int, name: str, tokens: int, episodes: Sequence[Episode]) -> list[Trajectory]:
        """Returns further trajectories of that replica for the trainer to score, if `tokens` are too few."""
        found = []
        for segment in (s for episode in episodes if episode.replica == name for s in episode.segments):
            if tokens < _ENOUGH and (fresh := int((self._versions([segment]) == step - 1).sum())):
                found.append(segment)
                tokens += fresh
        if tokens < _ENOUGH and name in self._probes:
            probes = await self._probes[name]
            check_versions(step, name, {span.version for probe in probes for span in probe.spans}, staleness=0)
            found += probes
        return found

    async def _ask(self, replica: Replica) -> list[Trajectory]:
        try:
            samples = await self._fleet.call(replica, replica.engine.generate(self._request))
        except WorkerError as error:
            self._fleet.drop(replica, error)
            return []
        return [Trajectory.of(self._request.prompt, sample, self._request.images) for sample in samples]


def check_versions(step: int, replica: str, versions: set[int], staleness: int) -> None:
    """Raises LogprobGapError if the step may not learn from tokens of those versions."""
    newest = step - 1
    oldest = max(0, newest - staleness)
    if stray := versions - set(range(oldest, newest + 1)):
        raise LogprobGapError(
            f"step {step}: {replica} sampled with version {min(stray)}, where this step may learn from {oldest} to "
            f"{newest}. If a loop of your own keeps episodes that long, raise algorithm.max_staleness. Otherwise "
            "something else is updating the engine; give each run its own servers."
        )

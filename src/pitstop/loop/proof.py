"""Compares logprobs on every step, for what digests cannot see: a wrong mapping of tensors, or a stale cache."""

import asyncio
from collections.abc import Mapping, Sequence
from typing import Self

from pitstop.config import Config
from pitstop.errors import LogprobGapError, WorkerError
from pitstop.loop.fleet import Fleet
from pitstop.loop.gap import Baseline, Gap, check_gap, gap_tolerance
from pitstop.loop.replica import Replica
from pitstop.loop.rollouts import Rollout
from pitstop.protocols import GenerateRequest, Trainer, Trajectory
from pitstop.rpc import cancel

_ENOUGH = 64  # tokens of a replica, so that one outlier does not decide
_PROBE_PROMPT, _PROBE_SAMPLES, _PROBE_TOKENS = 32, 8, 8


class Proof:
    """Of one step, for each replica that sampled some of its batch.

    The logprobs that training computes anyway are usually enough. But it skips groups without signal, which is what
    a broken replica would give, and where generation runs ahead a batch may have no token of the trainer's version.
    So each replica is then also sent a short probe, before the step's prompts can fill its queue.
    """

    def __init__(
        self,
        config: Config,
        trainer: Trainer,
        fleet: Fleet,
        prompt: list[int],
        step: int,
        baseline: Baseline,
    ) -> None:
        self._baseline = baseline
        self._config, self._trainer, self._fleet, self._step = config, trainer, fleet, step
        tokens = min(_PROBE_TOKENS, config.rollout.max_tokens)
        self._probe = GenerateRequest(
            prompt[:_PROBE_PROMPT], [*range(_PROBE_SAMPLES)], tokens, config.rollout.temperature
        )

    async def __aenter__(self) -> Self:
        probed = self._fleet.replicas if self._config.algorithm.max_staleness else ()
        self._probes = {replica.name: asyncio.create_task(self._ask(replica)) for replica in probed}
        return self

    async def __aexit__(self, *_: object) -> None:
        await cancel(*self._probes.values())

    async def check(self, rollouts: Mapping[Rollout, Sequence[float]]) -> Gap:
        """Call it before the step's first update, with the trainer's logprobs of each rollout that it has seen."""
        version, gaps = self._step - 1, {rollout.replica: Gap() for rollout in rollouts}
        for rollout, ours in rollouts.items():
            self._check_versions(rollout.replica, rollout.versions, self._config.algorithm.max_staleness)
            if ours:
                gaps[rollout.replica] += Gap.of(ours, rollout.logprobs, rollout.versions, version)
        unknown = [rollout for rollout, ours in rollouts.items() if not ours]
        witnesses = [(name, each) for name in gaps for each in await self._witnesses(name, gaps[name].tokens, unknown)]
        scores = await self._trainer.score([trajectory for _, trajectory in witnesses]) if witnesses else []
        for (name, trajectory), ours in zip(witnesses, scores, strict=True):
            gaps[name] += Gap.of(ours, trajectory.sampled_logprobs, trajectory.sampled_versions, version)
        for name, gap in gaps.items():
            if gap.tokens:  # one that was lost after sampling only stale tokens has nothing left to prove
                tolerance = gap_tolerance(self._config, self._fleet.dtypes, self._baseline, gap.tokens)
                check_gap(gap, tolerance, self._step, name)
        pooled = sum(gaps.values(), Gap())
        self._baseline.add(pooled)
        return pooled

    async def _witnesses(self, replica: str, tokens: int, rollouts: Sequence[Rollout]) -> list[Trajectory]:
        """What to score, if `tokens` are too few."""
        found = []
        for segment in (s for rollout in rollouts if rollout.replica == replica for s in rollout.episode.segments):
            if tokens < _ENOUGH and (fresh := segment.sampled_versions.count(self._step - 1)):
                found.append(segment)
                tokens += fresh
        if tokens < _ENOUGH and replica in self._probes:
            found += await self._probes[replica]
        return found

    async def _ask(self, replica: Replica) -> list[Trajectory]:
        try:
            samples = await self._fleet.call(replica, replica.engine.generate(self._probe))
        except WorkerError as error:
            self._fleet.drop(replica, error)
            return []
        for sample in samples:
            self._check_versions(replica.name, sample.versions, staleness=0)
        return [Trajectory.of(self._probe.prompt, sample) for sample in samples]

    def _check_versions(self, replica: str, versions: Sequence[int], staleness: int) -> None:
        newest = self._step - 1
        oldest = max(0, newest - staleness)
        if stray := set(versions) - set(range(oldest, newest + 1)):
            raise LogprobGapError(
                f"step {self._step}: {replica} sampled with version {min(stray)}, where this run had given it "
                f"{oldest} to {newest}. Something else is updating the engine; give each run its own servers."
            )

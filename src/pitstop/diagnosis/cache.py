"""Looks for a stale prefix cache, by comparing what a server samples through its cache with what it scores without.

Scoring a whole sequence takes nothing from the cache on any engine, since every position needs its logits. The same
prompt with other first tokens is in no cache, and so shows how far the two ways differ by rounding alone.
"""

import math
import random
from collections.abc import Sequence
from contextlib import suppress
from typing import Protocol

import numpy as np

from pitstop.diagnosis.findings import Finding, Outcome, counted
from pitstop.errors import UnreachableError, WorkerError
from pitstop.images import Image
from pitstop.inspection import probe_start
from pitstop.messages import EngineInfo, GenerateRequest, SamplingParams, ScoreRequest
from pitstop.trajectory import Sample

_SAMPLES, _TOKENS = 4, 16
_TIMES_ROUNDING, _ATTEMPTS = 4, 3
# Limits on a mean gap, by the server's precision: what is never worth reporting, and what rounding never reaches.
_LIMITS = {"float32": (1e-4, 1e-3), "fp8": (0.05, 0.9)}
_OTHERWISE = (0.02, 0.6)


class SamplesAndScores(Protocol):
    """Samples and scores, as an `Engine` does."""

    async def generate(self, request: GenerateRequest) -> list[Sample]: ...

    async def score(self, request: ScoreRequest) -> list[np.ndarray]: ...


class _RefittedError(Exception):
    """The server's weights changed during a comparison, which therefore shows nothing."""


async def uncached_logprobs(
    model: SamplesAndScores, tokens: Sequence[int] | np.ndarray, images: Sequence[Image] = ()
) -> np.ndarray:
    """Returns the logprob of each token but the first, at temperature 1."""
    return (await model.score(ScoreRequest(np.array(tokens[:1]), [np.array(tokens[1:])], list(images))))[0]


async def check_cache(
    model: SamplesAndScores, prompts: Sequence[Sequence[int]], origin: str, vocabulary: int, info: EngineInfo | None
) -> Finding:
    """Tries each prompt, and begins again if the weights change meanwhile. `origin` says where they came from."""
    limits = _LIMITS.get(info.quantization or info.dtype, _OTHERWISE) if info else _OTHERWISE
    for _ in range(_ATTEMPTS):
        with suppress(_RefittedError):
            return await _attempt(_Meter(model, vocabulary), prompts, origin, limits)
    return Finding("cache", Outcome.UNKNOWN, f"the weights changed during each of {_ATTEMPTS} attempts to test it")


async def _attempt(
    meter: "_Meter", prompts: Sequence[Sequence[int]], origin: str, limits: tuple[float, float]
) -> Finding:
    (floor, ceiling), gaps, refusal = limits, {}, None
    for prompt in map(tuple, prompts):
        try:
            gaps[prompt] = await meter.gap(prompt)
        except UnreachableError:
            raise
        except WorkerError as error:  # it may leave no room for the sample
            refusal = error
    if not gaps:
        return Finding("cache", Outcome.UNKNOWN, f"the server could not sample and score any prompt: {refusal}")

    rounding = await meter.gap_if_new(next(iter(gaps)), floor / _TIMES_ROUNDING)
    if rounding > ceiling:
        await meter.check_same_weights(ceiling)
        return Finding(
            "sampling",
            Outcome.DIFFERS,
            f"even on a new prompt, it samples with logprobs that are {rounding:.2g} on average from those that it "
            "scores the same tokens with. It changes the distribution (penalties, top-p, a logits processor), or it "
            "decodes wrongly (a CUDA graph with old weights, a quantised KV cache)",
        )
    limit, stale = max(floor, _TIMES_ROUNDING * rounding), []
    for prompt, gap in gaps.items():
        # One sample can be far off in a sound server, as when a router's choice flips, so a gap must come back.
        gaps[prompt] = gap = min(gap, await meter.gap(prompt)) if gap > limit else gap
        if gap > limit and gap > _TIMES_ROUNDING * await meter.gap_if_new(prompt, gap / _TIMES_ROUNDING):
            stale.append(gap)
    tried = f"{counted(len(gaps), 'prompt')} ({origin})"
    if stale:
        await meter.check_same_weights(limit)
        return Finding(
            "cache",
            Outcome.DIFFERS,
            f"it is stale: on {len(stale)} of {tried}, logprobs through the prefix cache are up to {max(stale):.2g} on "
            f"average from those computed afresh, where rounding gives {rounding:.1g}. Other weights filled the cache; "
            "flush it after every update of the weights",
        )
    text = f"{tried} showed no stale cache. That misses other prompts, and a mean gap in logprobs of up to "
    text += f"{max(limit, *gaps.values()):.1g}"
    return Finding("cache", Outcome.SAME, text)


class _Meter:
    """Measures the mean gap between sampling and scoring. It raises _RefittedError if it sees the weights change."""

    def __init__(self, model: SamplesAndScores, vocabulary: int) -> None:
        self._model, self._vocabulary = model, vocabulary
        self._draws = random.Random()  # not seeded: the cache may hold what an earlier check drew
        self._versions: set[int] = set()
        self._first: tuple[list[int], np.ndarray] | None = None  # a sequence, and how it was scored at the start

    async def gap(self, prompt: Sequence[int]) -> float:
        self._first = self._first or ([*prompt, 0], await uncached_logprobs(self._model, [*prompt, 0]))
        gaps = []
        for sample in await self._sample(prompt, _SAMPLES, _TOKENS):
            scores = await uncached_logprobs(self._model, [*prompt, *sample.tokens.tolist()])
            gaps.append(np.abs(scores[len(prompt) - 1 :] - sample.logprobs))
        if not math.isfinite(gap := float(np.concatenate(gaps).mean())):
            raise WorkerError("its logprobs are not finite")
        return gap

    async def gap_if_new(self, prompt: Sequence[int], low: float) -> float:
        """Changes the prompt's first tokens. Unless the gap is `low` it tries again, as those may be cached too."""
        gap = await self.gap([*self._new_tokens(), *prompt[3:]])
        return gap if gap < low else min(gap, await self.gap([*self._new_tokens(), *prompt[3:]]))

    async def check_same_weights(self, limit: float) -> None:
        """Goes by the version, and also by logprobs, because an update by other means need not change the version."""
        assert self._first
        tokens, scores = self._first
        if np.abs(await uncached_logprobs(self._model, tokens) - scores).mean() > limit:
            raise _RefittedError
        await self._sample(self._new_tokens(), 1, 1)

    def _new_tokens(self) -> list[int]:
        ordinary = range(min(self._vocabulary, 30_000))  # special tokens, such as an image's place, come later
        return [min(token, self._vocabulary - 1) for token in probe_start(*self._draws.choices(ordinary, k=2))]

    async def _sample(self, prompt: Sequence[int], count: int, tokens: int) -> list[Sample]:
        seeds = [self._draws.getrandbits(62) for _ in range(count)]
        request = GenerateRequest(np.array(prompt), seeds, SamplingParams(tokens), last_turn=True)
        samples = await self._model.generate(request)
        self._versions |= {span.version for sample in samples for span in sample.spans}
        if len(self._versions) > 1:
            raise _RefittedError
        return samples

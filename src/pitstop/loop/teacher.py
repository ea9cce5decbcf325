"""Asks a teacher's engines how likely they find what the student sampled."""

import itertools
from collections import defaultdict
from collections.abc import Sequence

from pitstop.loop.fleet import Fleet
from pitstop.loop.left_out import Verdict
from pitstop.loop.route import Route
from pitstop.protocols import ScoreRequest, Trajectory
from pitstop.rpc import together


async def teacher_logprobs(
    teachers: Fleet, episodes: Sequence[Sequence[Trajectory]], verdict: Verdict
) -> list[list[float]]:
    """For each sampled token of each of a group's episodes. Segments with the same prompt share a request."""
    by_prompt: dict[tuple[int, ...], list[Trajectory]] = defaultdict(list)
    for segment in itertools.chain(*episodes):
        by_prompt[tuple(segment.tokens[: segment.sampled.index(True)])].append(segment)
    found: dict[int, list[float]] = {}

    async with Route(teachers, len(episodes), verdict) as route:

        async def ask(prompt: tuple[int, ...], segments: list[Trajectory]) -> None:
            request = ScoreRequest(list(prompt), [segment.tokens[len(prompt) :] for segment in segments])
            scores = await route.ask(lambda engine: engine.score(request))
            for segment, logprobs in zip(segments, scores, strict=True):
                found[id(segment)] = list(itertools.compress(logprobs, segment.sampled[len(prompt) :]))

        await together(itertools.starmap(ask, by_prompt.items()))
    return [[logprob for segment in segments for logprob in found[id(segment)]] for segments in episodes]

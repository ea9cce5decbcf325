"""Finds out why a replica has failed the logprob check, by the comparisons of `pitstop verify`."""

import asyncio
from collections.abc import Sequence

import numpy as np

from pitstop.diagnosis.cache import check_cache, uncached_logprobs
from pitstop.diagnosis.config import check_config
from pitstop.diagnosis.findings import Finding, Outcome, table
from pitstop.fleet.replica import Replica
from pitstop.images import images_before
from pitstop.inspection import PROMPT_TOKENS
from pitstop.models.same_model import config_of
from pitstop.protocols import Trainer
from pitstop.refit import TornError
from pitstop.trajectory import NO_VERSION, Example, TokenSpan, Trajectory

DEADLINE_S = 45.0  # for all calls to a replica
_TRIED = 4  # of the failing trajectories
_SCORED = 1024  # tokens of each; an engine holds logits for all of them
_CAUSES = {
    "weights": "something has changed its weights since the refit",
    "config": "it has another config",
    "cache": "it has the right weights, and a stale cache",
    "sampling": "it samples from another distribution than it scores",
    "logprobs": "it computes another model from the same weights and config, as with a wrong mapping of tensors, a "
    "faulty kernel or quantisation",
}
_NOT_FOUND = (
    "The cause was not found. It may compute another model from the same weights (a wrong mapping of tensors), change "
    "the distribution that it samples (penalties, top-p), or have kept a cache from older weights."
)
_GONE = (
    "It agrees with the trainer now. The cause has gone, as a stale cache does when it is evicted, or it shows only "
    f"under load or after {_SCORED:,} tokens."
)


class GapExaminer:
    """Examines replicas that should serve `version` of the trainer's `model`. It may examine several at once."""

    def __init__(self, trainer: Trainer, model: str, version: int) -> None:
        self._trainer, self._model, self._version = trainer, model, version
        self._trainers_turn = asyncio.Lock()

    async def cause(self, replica: Replica, failing: Sequence[Trajectory], tolerance: float) -> str:
        """Returns lines that name the cause and say what was compared. Its own failure only adds a line."""
        findings: list[Finding] = []
        stopped = "It has given its memory to the trainer; with cluster.colocate=false it can be examined further."
        try:
            config = config_of(self._model)
            findings.append(check_config(replica.info, config))
            if not replica.released:
                await self._examine(replica, failing, tolerance, config.get_text_config().vocab_size, findings)
                stopped = ""
        except TimeoutError:
            stopped = f"The examination was given up after {DEADLINE_S:g} s."
        except Exception as error:
            stopped = f"The examination failed: {error}"
        causes = (f"The cause: {_CAUSES[each.subject]}." for each in findings if each.outcome is Outcome.DIFFERS)
        complete = not stopped and all(each.outcome is Outcome.SAME for each in findings)
        return "\n".join(filter(None, [next(causes, _GONE if complete else _NOT_FOUND), table(findings), stopped]))

    async def _examine(
        self, replica: Replica, failing: Sequence[Trajectory], tolerance: float, vocabulary: int, found: list[Finding]
    ) -> None:
        """Adds to `found` as it goes, so that a failure loses nothing."""
        tried = [_beginning(trajectory) for trajectory in failing[:_TRIED]]
        prompts = dict.fromkeys(
            tuple(each.tokens[: min(each.spans[0].start, PROMPT_TOKENS)].tolist()) for each in failing
        )
        # Outside the deadline: a call that is cut short may reach only some ranks, which could then save nothing.
        async with self._trainers_turn:
            ours = np.concatenate(await self._trainer.forward([Example([each]) for each in tried], "policy", 1.0))
        async with asyncio.timeout(DEADLINE_S):
            found.insert(0, await self._weights(replica))
            some = list(prompts)[:_TRIED]
            found.append(await check_cache(replica.engine, some, "of the failing samples", vocabulary, replica.info))
            theirs = [
                (await uncached_logprobs(replica.engine, each.tokens, each.images))[each.mask[1:]] for each in tried
            ]
        gap = np.abs(ours - np.concatenate(theirs)).mean()
        text = f"without the cache, {len(ours):,} of the failing tokens are {gap:.2g} on average from the trainer's"
        found.append(Finding("logprobs", Outcome.SAME if gap <= tolerance else Outcome.DIFFERS, text))

    async def _weights(self, replica: Replica) -> Finding:
        try:
            await replica.read_back(self._version)
        except TornError as error:
            return Finding("weights", Outcome.DIFFERS, str(error))
        return Finding("weights", Outcome.SAME, f"they have the digests of version {self._version}")


def _beginning(trajectory: Trajectory) -> Trajectory:
    """Returns its first tokens. If the prompt takes them all, some of that counts as sampled, to be scored."""
    length = _SCORED
    for image in trajectory.images:  # these do not count, and so none is cut
        length += image.stop - image.start if image.start < length else 0
    spans = [span._replace(stop=min(span.stop, length)) for span in trajectory.spans if span.start < length]
    spans = spans or [TokenSpan(length - _SCORED // 2, length, NO_VERSION)]
    return Trajectory(trajectory.tokens[:length], spans, np.zeros(0), images=images_before(trajectory.images, length))

"""The built-in training loop, for every algorithm. It uses only the verbs that `pitstop.start` gives users."""

import itertools
from collections.abc import Sequence

import numpy as np

from pitstop.algorithms.objective import needs_all
from pitstop.algorithms.registry import algorithm_of, has_kl_in_reward, loss_of
from pitstop.controller.run import Run
from pitstop.rollout.episode import Group, is_tied
from pitstop.tasks.episode import Episode


async def train(run: Run) -> None:
    """Takes the steps that the run has left, and evaluates the model whenever that is due."""
    if run.evaluation_due:  # at step 0, or because the run was stopped between a checkpoint and its evaluation
        await run.evaluate()
    while run.step < run.config.steps:
        groups = await run.rollout()
        await learn(run, groups)
        await run.refit(wait=not run.config.algorithm.max_staleness)
        if run.evaluation_due:
            await run.evaluate()
    await run.save()


async def learn(run: Run, groups: Sequence[Group]) -> None:
    """Makes one step's updates."""
    algorithm, settings = algorithm_of(run.config), run.config.algorithm
    if algorithm.resamples:  # tied groups have been replaced, so they do not count even in the average
        groups = [group for group in groups if not is_tied(group)]
    advantages = await run.advantages(groups)
    mini_batches = _split(groups, settings.mini_batches)

    if not (settings.value_warmup_steps and run.step < settings.value_warmup_steps):
        # Ratios are relative to the policy before the first update. That update finds its own logprobs anyway.
        if not has_kl_in_reward(run.config):  # or else the advantages have found them all
            later, every = itertools.chain(*mini_batches[1:]), needs_all(loss_of(run.config)) or settings.mask_mismatch
            await run.forward([episode for episode in later if every or np.any(advantages[episode])])
        for episodes in mini_batches * settings.epochs:
            await run.forward_backward(episodes, advantages)
            await run.optim_step()
    if algorithm.critic:
        for episodes in mini_batches * settings.epochs:
            await run.forward_backward(episodes, model="value")
            await run.optim_step(model="value")


def _split(groups: Sequence[Group], parts: int) -> list[list[Episode]]:
    """Splits a batch between its groups, so that a prompt is still computed once."""
    parts = max(1, min(parts, len(groups)))
    bounds = itertools.pairwise(len(groups) * part // parts for part in range(parts + 1))
    return [list(itertools.chain(*groups[start:stop])) for start, stop in bounds]

"""An environment with a long tail: a checker that mostly answers at once, and now and then takes many seconds."""

import asyncio
import itertools
import random
from collections import defaultdict

MEDIAN_S, SIGMA, LONGEST_S = 1.0, 1.5, 30.0
calls = defaultdict(itertools.count)  # by task; a task always has the same rollout worker, however many there are


async def checked(task, session):
    """The delays depend on the task alone, so every run waits for the same ones."""
    draws = random.Random(f"{task.id} {next(calls[task.id])}")
    await session.reply()
    await asyncio.sleep(min(LONGEST_S, MEDIAN_S * draws.lognormvariate(0, SIGMA)))
    session.add("user", "Checked. Your answer?")
    await session.reply()

"""Trains on the quickstart's sums with a loop of its own: REINFORCE on each group's best samples."""

import asyncio
import sys
from pathlib import Path

import pitstop

HERE = Path(__file__).parent


def reinforce(logprobs, advantages):
    return -advantages * logprobs


async def main():
    async with pitstop.start(HERE / "quickstart.toml", f"out={HERE.parent}/runs/own_loop", *sys.argv[1:]) as run:
        await run.evaluate()
        for step in range(run.step, run.config.steps):
            groups = await run.rollout(run.tasks[4 * step : 4 * step + 4])
            best = [each for group in groups for each in group if each.reward == max(e.reward for e in group) > 0]
            await run.forward_backward(best, advantages=[episode.reward for episode in best], loss=reinforce)
            await run.optim_step(lr=2e-5)
            await run.refit()
        await run.evaluate()
        print("saved", await run.save())


if __name__ == "__main__":
    asyncio.run(main())

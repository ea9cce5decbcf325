"""How much of a run's update is left once its weights are rounded to half precision, with and without dithering.

    python -m benchmarks.rounding [--lr 2e-5] [--steps 10]

It runs the quickstart in float32, keeps every version on disk (0.5 GB each), and rounds those. So it needs no fast
half-precision arithmetic, and each rounding is judged on the same update. `kept` is the rounded model's change since
step 0, projected on the float32 model's. `changed` is the share of the rounded weights that the last step changed.
"""

import argparse
import itertools
import subprocess
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

import torch

from pitstop.refit import load_published
from pitstop.refit.layout.boxes import Box
from pitstop.refit.layout.shards import Shard
from pitstop.trainers.dither import dither

QUICKSTART = Path(__file__).parents[1] / "examples/quickstart.toml"
ROUNDINGS = list(itertools.product([torch.bfloat16, torch.float16], [False, True]))


def compare(start, before, after):
    """Returns `kept` and `changed` for each rounding, from the weights at the start and on both sides of a step."""
    along, changed, squared, count = defaultdict(float), defaultdict(int), 0.0, 0
    for name in {id(tensor): name for name, tensor in start.items()}.values():
        earlier, update = ((weights[name] - start[name]).flatten() for weights in (before, after))
        squared, count = squared + (update @ update).item(), count + len(update)
        for dtype, dithered in ROUNDINGS:
            masters = start[name].clone()
            if dithered:
                dither([Shard(name, Box.whole(masters.shape), masters)], dtype)
            first, old, new = ((masters.flatten() + change).to(dtype) for change in (0, earlier, update))
            along[dtype, dithered] += ((new.float() - first.float()) @ update).item()
            changed[dtype, dithered] += (new != old).count_nonzero().item()
    return {key: (along[key] / squared, changed[key] / count) for key in ROUNDINGS}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--lr", type=float, default=2e-5)
    parser.add_argument("--steps", type=int, default=10)
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as out:
        settings = [f"out={out}", f"steps={given.steps}", f"trainer.lr={given.lr}", "dtype=float32", "data.eval="]
        settings += ["checkpoint_every=0", "refit.transport=disk", "refit.delta=off", f"refit.keep={given.steps + 1}"]
        subprocess.run([sys.executable, "-m", "pitstop", "train", QUICKSTART, *settings], check=True)
        for step in sorted({1, given.steps // 2 or 1, given.steps}):
            versions = (load_published(f"{out}/published/version-{number:06}") for number in (0, step - 1, step))
            for (dtype, dithered), (kept, changed) in compare(*versions).items():
                print(f"step {step}, {dtype}{', dithered' if dithered else ''}: kept {kept:.1%}, changed {changed:.2%}")


if __name__ == "__main__":
    main()

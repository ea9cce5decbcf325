"""The learning rate over a run."""

import math
from typing import Literal


def lr_factor(step: int, steps: int, warmup_steps: int, schedule: Literal["constant", "linear", "cosine"]) -> float:
    """For steps counted from 1. A decay heads for zero one step past the end, so that no step is wasted."""
    if step <= warmup_steps:
        return step / warmup_steps
    done = (step - warmup_steps - 1) / (steps - warmup_steps)
    return {"constant": 1.0, "linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2}[schedule]

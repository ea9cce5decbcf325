"""Computes the metrics of a step that are means over its tokens."""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from pitstop.trajectory import Example


@np.errstate(invalid="ignore", over="ignore")
def token_metrics(examples: Sequence[Example], reference_name: str) -> dict[str, float]:
    """Returns means over tokens, of whatever the step has computed and found finite."""

    def differences(ours: str, theirs: str) -> Iterator[np.ndarray]:
        pairs = ((getattr(example, ours), getattr(example, theirs)) for example in examples)
        return (np.subtract(one, other, dtype=float) for one, other in pairs if one is not None and other is not None)

    surprise = _finite_mean(-example.logprobs for example in examples)
    means = {
        "entropy": surprise,  # unless the trainer has measured it
        "entropy/sampled": surprise,
        f"kl/{reference_name}": _finite_mean(differences("logprobs", "reference")),
        "drift/sampling": _finite_mean(map(np.abs, differences("old", "logprobs"))),
        "drift/updates": _finite_mean(map(np.abs, differences("latest", "old"))),
        "value/loss": _finite_mean(errors**2 / 2 for errors in differences("values", "returns")),
    }
    return {name: mean for name, mean in means.items() if mean is not None}


def _finite_mean(arrays: Iterable[np.ndarray]) -> float | None:
    total, count = 0.0, 0
    for array in arrays:
        values = array[np.isfinite(array)]
        total, count = total + float(values.sum(dtype=float)), count + len(values)
    return total / count if count else None

"""The proof, on every step, that the engines serve the trainer's weights. Digests cannot see a wrong mapping."""

from collections.abc import Iterable

from pitstop.config import Config
from pitstop.errors import LogprobGapError
from pitstop.protocols import Gap

# On the mean over a step's tokens. One token can be far off in a sound run, as when a router's choice flips.
_FLOAT32_TOLERANCE = 1e-3
_HALF_TOLERANCE = 0.1


def gap_tolerance(config: Config, engine_dtypes: Iterable[str]) -> float:
    if config.algorithm.max_logprob_gap:
        return config.algorithm.max_logprob_gap
    exact = all(dtype in ("float32", "float") for dtype in (config.dtype, *engine_dtypes))
    return (_FLOAT32_TOLERANCE if exact else _HALF_TOLERANCE) / min(1, config.rollout.temperature)


def check_gap(gap: Gap, tolerance: float, step: int) -> None:
    if not gap.tokens:
        raise LogprobGapError(
            f"step {step}: no token was sampled by the trainer's weights (version {step - 1}). "
            "Something else is updating the engine; give each run its own servers."
        )
    if gap.mean <= tolerance:
        return
    if step == 1:
        cause = (
            "it computes another model from the same weights (quantisation, another config, a wrong mapping of "
            "tensors), or it changes the distribution it samples (penalties, top-p, logprobs before temperature)"
        )
    else:
        cause = (
            "it kept something from older weights, such as a cache or a repacked copy, or something else wrote to it"
        )
    raise LogprobGapError(
        f"step {step}: the engine's logprobs differ from the trainer's by {gap.mean:.3g} on average "
        f"(at most {gap.max:.3g}, over {gap.tokens} tokens), past the tolerance of {tolerance:.3g}.\n"
        f"Most likely {cause}. If the gap is expected, raise algorithm.max_logprob_gap."
    )

"""A reward receives, by name, the arguments it declares, and returns a number."""


def stops(stopped: bool) -> float:
    """A point for ending the turn within `rollout.max_tokens`."""
    return float(stopped)

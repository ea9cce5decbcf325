"""A reward receives, by name, the arguments it declares, and returns a number."""

import re


def accuracy(completion: str, answer: str) -> float:
    """A point if the last number in the reply is the answer."""
    return float(re.findall(r"\d+", completion)[-1:] == [answer])


def stops(stopped: bool) -> float:
    """A point for ending the turn within `rollout.max_tokens`."""
    return float(stopped)

import os
from pathlib import Path


def letters(completion, scale):
    metrics = Path(os.environ.get("STOP_AFTER_TWO_STEPS_IN", "nowhere"), "metrics.jsonl")
    if metrics.exists() and metrics.read_text().count("\n") == 2:
        raise RuntimeError("this run stops early")
    return scale * sum(character.isascii() and character.isalpha() for character in completion)

"""Pitstop trains language models with reinforcement learning."""

import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from pitstop.errors import PitstopError

__all__ = ["PitstopError", "train"]


def train(
    config: str | os.PathLike[str] | Mapping[str, Any],
    *overrides: str,
    rewards: Sequence[str | Callable[..., Any]] | Callable[..., Any] = (),
) -> Path:
    """Does what `pitstop train` does, and returns the folder of the trained model. A failure raises PitstopError.

    Ctrl-C saves the run first, and then raises KeyboardInterrupt.

    Args:
        config: A TOML file, or a dict that is laid out as one or has dotted keys.
        overrides: As on the command line, such as "trainer.lr=1e-5".
        rewards: Functions. They follow those that `reward.functions` names, and displace its default.
    """
    from pitstop.config.load import config_from_dict, load_config

    asked = config_from_dict(config, overrides) if isinstance(config, Mapping) else load_config(Path(config), overrides)
    from pitstop.api.train import train

    return train(asked, [rewards] if callable(rewards) or isinstance(rewards, str) else rewards)

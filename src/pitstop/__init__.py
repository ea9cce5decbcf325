"""Pitstop trains language models with reinforcement learning.

Importing it is quick: each function loads the rest of the package when it is called.
"""

import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pitstop.errors import PitstopError

if TYPE_CHECKING:
    from pitstop.config.schema import Config
    from pitstop.controller.run import Run

__all__ = ["PitstopError", "start", "train"]

_Settings = str | os.PathLike[str] | Mapping[str, Any]
_Reward = str | Callable[..., Any]


def train(config: _Settings, *overrides: str, rewards: Sequence[_Reward] | _Reward = ()) -> Path:
    """Does what `pitstop train` does, and returns the folder of the trained model. A failure raises PitstopError.

    Ctrl-C saves the run first, and then raises KeyboardInterrupt.

    Args:
        config: A TOML file, or a dict that is laid out as one or has dotted keys.
        overrides: As on the command line, such as "trainer.lr=1e-5".
        rewards: Functions. They follow those that `reward.functions` names, and displace its default.
    """
    asked = _loaded(config, overrides)
    from pitstop.api.train import train

    return train(asked, _listed(rewards))


def start(
    config: _Settings, *overrides: str, rewards: Sequence[_Reward] | _Reward = ()
) -> "AbstractAsyncContextManager[Run]":
    """Starts a run for a training loop of your own, as in `async with pitstop.start("run.toml") as run`.

    The arguments are those of `train`. Leaving the block saves the last whole step, and stops the workers.
    """
    asked = _loaded(config, overrides)
    from pitstop.api.train import start

    return start(asked, _listed(rewards))


def _loaded(config: _Settings, overrides: Sequence[str]) -> "Config":
    from pitstop.config.load import config_from_dict, load_config

    return config_from_dict(config, overrides) if isinstance(config, Mapping) else load_config(Path(config), overrides)


def _listed(rewards: Sequence[_Reward] | _Reward) -> Sequence[_Reward]:
    return [rewards] if callable(rewards) or isinstance(rewards, str) else rewards

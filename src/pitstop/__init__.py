"""Pitstop trains language models with reinforcement learning.

Importing it is quick: each function loads the rest of the package when it is called.
"""

import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from pitstop.errors import PitstopError, ServersError

if TYPE_CHECKING:
    from pitstop.api.connect import Servers
    from pitstop.config.schema import Config
    from pitstop.controller.run import Run
    from pitstop.refit import Publisher

__all__ = ["PitstopError", "ServersError", "connect", "start", "train"]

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


def connect(
    urls: str | Sequence[str],
    publisher: "Publisher",
    *,
    token: str | None = None,
    config: Any = None,
    in_flight: Literal["recompute", "keep"] = "recompute",
    timeout_s: float = 300,
) -> "Servers":
    """Attaches running servers to your own trainer's publisher, for `servers.refit(publisher.publish())`.

    It changes no weight, and raises PitstopError unless every server fits the model. With torch.distributed, every
    rank may run the same lines.

    Args:
        urls: Servers that `pitstop serve` has started, of any engines.
        publisher: A `pitstop.refit.Publisher`.
        token: The servers' token; by default, `PITSTOP_TOKEN` or the one that `pitstop serve` has left.
        config: A transformers config, or a model's folder or name, with which each server's config must agree. By
            default it is the published model's own, if that has one.
        in_flight: Whether running requests `recompute` their KV cache after a refit, or `keep` it.
        timeout_s: The longest that each phase of a refit may take.
    """
    from pitstop.api.connect import Servers

    servers = Servers(urls, publisher, token, config, in_flight, timeout_s)
    try:
        servers.attach()
    except BaseException:
        servers.close()
        raise
    return servers


def _loaded(config: _Settings, overrides: Sequence[str]) -> "Config":
    from pitstop.config.load import config_from_dict, load_config

    return config_from_dict(config, overrides) if isinstance(config, Mapping) else load_config(Path(config), overrides)


def _listed(rewards: Sequence[_Reward] | _Reward) -> Sequence[_Reward]:
    return [rewards] if callable(rewards) or isinstance(rewards, str) else rewards

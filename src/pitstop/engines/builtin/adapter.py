"""What the controller knows of the built-in engine."""

from typing import Any, ClassVar

from pitstop.config import EngineConfig
from pitstop.errors import InputError
from pitstop.front.args import check_args
from pitstop.front.client import FrontClient


class Builtin(FrontClient):
    module = "pitstop.engines.builtin.server"
    requires: ClassVar[dict[str, str]] = {}
    spans_nodes = False

    @staticmethod
    def check(config: EngineConfig, model_config: Any) -> None:
        if config.tp != 1:
            raise InputError("the built-in engine has no tensor parallelism; use engine.replicas, or another engine")
        check_args(config.args, "the built-in engine")

"""Adapts the built-in engine to the controller."""

from typing import Any, ClassVar

from pitstop.config.schema import Config, EngineConfig
from pitstop.engines.serving.args import check_args
from pitstop.engines.serving.client import ServingClient
from pitstop.errors import InputError
from pitstop.models.vision import FAMILIES


class Builtin(ServingClient):
    """Says how the built-in engine starts, and refuses settings that it does not have."""

    module = "pitstop.engines.builtin.server"
    requires: ClassVar[dict[str, str]] = {}
    spans_nodes = False
    image_families = tuple(FAMILIES)
    adapts_experts = True

    @staticmethod
    def check(config: EngineConfig, model_config: Any) -> None:
        if config.tp != 1:
            raise InputError("the built-in engine has no tensor parallelism; use engine.replicas, or another engine")
        if getattr(model_config, "model_type", None) == "recurrent_gemma":
            raise InputError("the built-in engine cannot batch RecurrentGemma, which keeps its state outside its cache")
        check_args(config.args, "the built-in engine")

    @staticmethod
    def why_merged(config: EngineConfig, model_config: Any) -> str:
        """Returns nothing, because this engine runs the same transformers model as the trainer."""
        return ""

    @staticmethod
    def why_no_routing(config: Config) -> str:
        return (
            "the built-in engine records them only if the run starts it; remove engine.urls"
            if config.engine.urls
            else ""
        )

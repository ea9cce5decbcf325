"""Adapts the Megatron engine to the controller."""

from typing import Any, ClassVar

from pitstop.config.schema import EngineConfig
from pitstop.engines.serving.args import check_args
from pitstop.engines.serving.client import ServingClient
from pitstop.models.megatron.architecture import Architecture


class MegatronEngine(ServingClient):
    """Says how the Megatron engine starts, and refuses models and layouts that it cannot run."""

    module = "pitstop.engines.megatron.server"
    requires: ClassVar[dict[str, str]] = {"megatron": "megatron-core", "triton": "triton"}
    spans_nodes = False
    loads_wrappers = False
    caches_latents = False  # with MLA too, it keeps every head's keys and values

    @staticmethod
    def check(config: EngineConfig, model_config: Any) -> None:
        Architecture.of(model_config).check_layout("engine", config.tp)
        check_args(config.args, "the Megatron engine")

    @staticmethod
    def why_merged(config: EngineConfig, model_config: Any) -> str:
        """Returns nothing, because every layer that the trainer can adapt is one of Megatron's linear layers."""
        return ""

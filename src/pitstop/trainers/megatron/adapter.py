"""Adapts the Megatron trainer to the controller."""

from typing import Any, ClassVar

from pitstop.config.schema import Config, TrainerConfig
from pitstop.errors import InputError
from pitstop.models.megatron.architecture import Architecture
from pitstop.models.size import ModelSize
from pitstop.trainers.lora_targets import adapter_of
from pitstop.trainers.megatron.footprint import footprint


class MegatronTrainer:
    """Says how the Megatron trainer starts, and refuses models and layouts that it cannot train."""

    module = "pitstop.trainers.megatron.learner"
    requires: ClassVar[dict[str, str]] = {"megatron": "megatron-core", "triton": "triton"}
    uses_sampling_masks = True
    replays_routing = True
    splits_sequences = True
    loads_wrappers = False
    adapter_of = staticmethod(adapter_of)
    footprint = staticmethod(footprint)

    @staticmethod
    def check(config: TrainerConfig, model_config: Any) -> None:
        if config.dp_replicate > 1:
            raise InputError(
                "trainer.dp_replicate is for the fsdp trainer; Megatron's data-parallel ranks always each hold a copy, "
                "so set trainer.ranks instead"
            )
        (model := Architecture.of(model_config)).check_layout("trainer", config.tp, config.pp, config.ep)
        if config.ranks % (least := config.tp * config.pp * config.ep):
            raise InputError(f"trainer.ranks = {config.ranks} is not a multiple of tp x pp x ep = {least}")
        if config.lora_rank and config.transformer_engine:
            raise InputError("LoRA cannot adapt Transformer Engine's layers; set trainer.transformer_engine = false")
        if config.lora_rank and (adapter := adapter_of(config, model_config)):
            adapted = {int(name.split(".")[2]) for name in [*adapter.layers, *adapter.experts]}
            if idle := next(filter(adapted.isdisjoint, model.stages(config.pp)), None):
                raise InputError(
                    f"trainer.lora_targets leaves the pipeline stage with layers {idle[0]} to {idle[-1]} nothing to "
                    "train; add a target there, or lower trainer.pp"
                )

    @staticmethod
    def why_padded(config: Config, size: ModelSize) -> str:
        """Returns nothing, because every model that Megatron runs takes packed rows."""
        return ""

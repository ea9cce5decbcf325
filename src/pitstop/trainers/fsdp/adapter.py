"""Adapts the FSDP2 trainer to the controller."""

from typing import Any, ClassVar

from pitstop.config.schema import Config, TrainerConfig
from pitstop.errors import InputError
from pitstop.messages import LoraSpec
from pitstop.models.size import ModelSize
from pitstop.trainers.footprint import Footprint


class Fsdp:
    """Says how the FSDP2 trainer starts, and refuses layouts and LoRA targets that it cannot train."""

    module = "pitstop.trainers.fsdp.learner"
    requires: ClassVar[dict[str, str]] = {}
    uses_sampling_masks = True

    @staticmethod
    def check(config: TrainerConfig, model_config: Any) -> None:
        for key, ways in (("tp", config.tp), ("pp", config.pp), ("ep", config.ep)):
            if ways > 1:
                raise InputError(
                    f"trainer.{key} = {ways}, but the FSDP2 trainer has data parallelism only; "
                    "use trainer.ranks, or trainer.backend = megatron"
                )
        if config.ranks % config.dp_replicate:
            raise InputError(
                f"trainer.ranks = {config.ranks} is not a multiple of trainer.dp_replicate = {config.dp_replicate}; "
                "each copy of the model takes the same number of ranks"
            )
        if config.lora_rank:
            Fsdp.adapter_of(config, model_config)

    @staticmethod
    def adapter_of(config: TrainerConfig, model_config: Any) -> LoraSpec | None:
        from pitstop.trainers.lora_targets import adapter_of

        return adapter_of(config, model_config)

    @staticmethod
    def why_padded(config: Config, size: ModelSize) -> str:
        from pitstop.trainers.fsdp.prefix_sharing import why_padded

        return why_padded(size.config)

    @staticmethod
    def footprint(config: Config, size: ModelSize, padded_to: int) -> Footprint:
        from pitstop.trainers.fsdp.footprint import footprint

        return footprint(config, size, padded_to)

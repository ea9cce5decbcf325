"""Adapts the Megatron trainer to the controller."""

from typing import Any, ClassVar

from pitstop.config.schema import TrainerConfig
from pitstop.errors import InputError
from pitstop.models.megatron.architecture import Architecture


class MegatronTrainer:
    """Says how the Megatron trainer starts, and refuses models and layouts that it cannot train."""

    module = "pitstop.trainers.megatron.learner"
    requires: ClassVar[dict[str, str]] = {"megatron": "megatron-core", "triton": "triton"}

    @staticmethod
    def check(config: TrainerConfig, model_config: Any) -> None:
        if config.lora_rank:
            raise InputError("the Megatron trainer has no LoRA; remove trainer.lora_rank, or use the fsdp trainer")
        Architecture.of(model_config).check_layout("trainer", config.tp, config.pp, config.ep)
        if config.ranks % (least := config.tp * config.pp * config.ep):
            raise InputError(f"trainer.ranks = {config.ranks} is not a multiple of tp x pp x ep = {least}")

"""Adapts the FSDP2 trainer to the controller."""

from typing import Any, ClassVar

from pitstop.config.schema import TrainerConfig
from pitstop.errors import InputError


class Fsdp:
    """Says how the FSDP2 trainer starts, and refuses layouts and LoRA targets that it cannot train."""

    module = "pitstop.trainers.fsdp.learner"
    requires: ClassVar[dict[str, str]] = {}

    @staticmethod
    def check(config: TrainerConfig, model_config: Any) -> None:
        for key, ways in (("tp", config.tp), ("pp", config.pp), ("ep", config.ep)):
            if ways > 1:
                raise InputError(
                    f"trainer.{key} = {ways}, but the FSDP2 trainer has data parallelism only; "
                    "use trainer.ranks, or trainer.backend = megatron"
                )
        if config.lora_rank:
            from pitstop.trainers.fsdp.lora_targets import check_targets

            check_targets(model_config, config.lora_targets)

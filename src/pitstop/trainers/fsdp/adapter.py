"""Adapts the FSDP2 trainer to the controller."""

from typing import Any, ClassVar

from pitstop.config.schema import Config, TrainerConfig
from pitstop.errors import InputError
from pitstop.messages import LoraSpec
from pitstop.models.experts import stacked_experts
from pitstop.models.huggingface import meta_model
from pitstop.models.size import ModelSize
from pitstop.models.vision import FAMILIES
from pitstop.trainers.footprint import Footprint


class Fsdp:
    """Says how the FSDP2 trainer starts, and refuses layouts and LoRA targets that it cannot train."""

    module = "pitstop.trainers.fsdp.learner"
    requires: ClassVar[dict[str, str]] = {}
    uses_sampling_masks = True
    image_families = tuple(FAMILIES)
    splits_sequences = True
    replays_routing = True

    @staticmethod
    def check(config: TrainerConfig, model_config: Any) -> None:
        for key, ways in (("tp", config.tp), ("pp", config.pp)):
            if ways > 1:
                raise InputError(
                    f"trainer.{key} = {ways}, but the FSDP2 trainer has no tensor or pipeline parallelism; "
                    "use trainer.ranks, or trainer.backend = megatron"
                )
        if config.transformer_engine:
            raise InputError("trainer.transformer_engine is for the Megatron trainer; remove it")
        if config.ranks % config.dp_replicate:
            raise InputError(
                f"trainer.ranks = {config.ranks} is not a multiple of trainer.dp_replicate = {config.dp_replicate}; "
                "each copy of the model takes the same number of ranks"
            )
        if config.ep > 1:
            _check_experts(config, model_config)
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


def _check_experts(config: TrainerConfig, model_config: Any) -> None:
    if config.ranks % (least := config.ep * config.dp_replicate):
        raise InputError(f"trainer.ranks = {config.ranks} is not a multiple of ep x dp_replicate = {least}")
    counts = {len(experts.down_proj) for experts in stacked_experts(meta_model(model_config)).values()}
    if not counts:
        raise InputError(
            f"trainer.ep = {config.ep}, but the model ({model_config.model_type}) has no experts that ranks can share; "
            "remove trainer.ep, and trainer.ranks shards the whole model"
        )
    if odd := [count for count in counts if count % config.ep]:
        raise InputError(f"trainer.ep = {config.ep} does not divide the model's {odd[0]} experts")

"""Refuses a `trainer.cp` that the trainer, its ranks or the model cannot have."""

from typing import Any

from pitstop.config.schema import Config
from pitstop.errors import InputError
from pitstop.models.size import ModelSize
from pitstop.trainers.footprint import KnowsItsMemory


def check_context_parallel(trainer: Any, config: Config, model_config: Any) -> None:
    settings = config.trainer
    if settings.cp == 1 or not settings.ranks:  # an evaluation has no ranks
        return
    if not getattr(trainer, "splits_sequences", False):
        raise InputError(
            f"trainer.cp = {settings.cp}, but the trainer {settings.backend} cannot split a sequence between ranks "
            "(`splits_sequences`); remove trainer.cp, or use the fsdp or the megatron trainer"
        )
    if settings.ranks % (least := settings.tp * settings.pp * settings.cp):
        raise InputError(f"trainer.ranks = {settings.ranks} is not a multiple of tp x pp x cp = {least}")
    if isinstance(trainer, KnowsItsMemory) and (reason := trainer.why_padded(config, ModelSize.of(model_config))):
        raise InputError(
            f"trainer.cp = {settings.cp} needs packed batches, and this model takes padded ones, because {reason}; "
            "remove trainer.cp, and save memory with trainer.gradient_checkpointing or trainer.lora_rank"
        )

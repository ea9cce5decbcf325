"""Chooses whether the engines of a LoRA run get its adapter, or the whole model with the adapter merged in."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pitstop.config.schema import Config
from pitstop.errors import InputError
from pitstop.messages import LoraSpec
from pitstop.models.huggingface import has_tower, meta_model
from pitstop.protocols import Engine, PublishesAdapters, ServesAdapters, TrainerBackend
from pitstop.run_folder import START_ANEW, holds_a_run, read_marker


@dataclass(frozen=True)
class LoraChoice:
    """Holds the adapter that the engines could serve, or else why they cannot. Without LoRA it has neither."""

    adapter: LoraSpec | None = None
    why_merged: str = ""

    def resolved(self, config: Config) -> Config:
        """Returns the config with `refit.lora` filled in, unless the user or the memory plan has set it."""
        if config.refit.lora != "auto" or not (self.adapter or self.why_merged):
            return config
        refit = config.refit.model_copy(update={"lora": "adapter" if self.adapter else "merged"})
        return config.model_copy(update={"refit": refit})

    def served(self, config: Config) -> LoraSpec | None:
        return self.adapter if config.refit.lora == "adapter" else None

    def described(self, config: Config) -> str:
        """Returns the plan's line on it."""
        if adapter := self.served(config):
            return f"the engines serve the adapter, and only its {adapter.parameters:,} parameters travel"
        why = "the engines' base does not fit beside the trainer" if self.adapter else self.why_merged
        return f"merged into the weights, which all travel and are rounded to {config.dtype}: {why}" if why else ""


def with_lora_experts(config: Config) -> Config:
    """Returns the config with `trainer.lora_experts` filled in. A run that was stored without that key has none."""
    asked, out = config.trainer.lora_experts, Path(config.out)
    if not config.trainer.lora_rank:
        return config
    chosen = asked is not False
    if holds_a_run(out):
        chosen = bool(read_marker(out).identity.get("settings", {}).get("trainer.lora_experts"))
        if asked not in (None, chosen):
            raise InputError(
                f"{out} already holds a run with other settings: trainer.lora_experts was {chosen}. "
                f"To start anew, {START_ANEW}"
            )
    return config.model_copy(update={"trainer": config.trainer.model_copy(update={"lora_experts": chosen})})


def choose_lora(config: Config, trainer: type[TrainerBackend], engine: type[Engine], model_config: Any) -> LoraChoice:
    """Raises InputError if `refit.lora` asks for an adapter that the engines cannot serve."""
    if not (config.trainer.lora_rank and config.trainer.ranks):
        return LoraChoice()
    if has_tower(model_config):  # the layers' names depend on whether the workers load the whole wrapper
        model_config = meta_model(model_config, bool(config.data.images)).config
    adapter = trainer.adapter_of(config.trainer, model_config) if issubclass(trainer, PublishesAdapters) else None
    why = _why_merged(config, engine, model_config) if adapter else "the trainer cannot describe its adapter beforehand"
    if adapter and adapter.experts and not (why or getattr(engine, "adapts_experts", False)):
        why = f"{config.engine.backend} takes an adapter only without the experts (trainer.lora_experts = false)"
    if why and config.refit.lora == "adapter":
        raise InputError(f'refit.lora is "adapter", but {why}; remove refit.lora, and the adapter is merged')
    return LoraChoice(why_merged=why) if why else LoraChoice(adapter)


def _why_merged(config: Config, engine: type[Engine], model_config: Any) -> str:
    if config.refit.lora == "merged":
        return "refit.lora says so"
    if config.engine.urls:
        return "the servers of engine.urls were started without a place for an adapter"
    if config.engine.quantization:
        return "with engine.quantization the engines get their base from the trainer"
    if not issubclass(engine, ServesAdapters):
        return f"the engine {config.engine.backend} serves no adapters"
    return engine.why_merged(config.engine, model_config)

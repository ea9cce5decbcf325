"""Refuses backends that cannot read a run's images, and says what becomes of the vision tower."""

import math
from collections.abc import Sequence
from typing import Literal

from pitstop.backends import find_backend
from pitstop.config.schema import Config
from pitstop.errors import InputError
from pitstop.models.huggingface import ModelInfo, inspect_model
from pitstop.models.image_processor import image_text
from pitstop.models.vision import FAMILIES
from pitstop.tasks.image_file import scaled_size
from pitstop.tasks.task import Task

_UNKNOWN_SIZE = (1024, 1024)  # of the images that only the episodes show


def check_vision(config: Config, model: ModelInfo) -> None:
    """Raises InputError if a run has images, and one of its backends cannot read them with its model."""
    if not config.data.images:
        return
    models = {"trainer": model} if config.trainer.ranks else {}
    if config.generates:
        models["engine"] = model
    if config.teacher.model:
        models["teacher"] = inspect_model(config.teacher.model)
    for section, each in models.items():
        kind: Literal["trainer", "engine"] = "trainer" if section == "trainer" else "engine"
        check_family(each, kind, getattr(config, section).backend, "the run has images", f"{section}.backend")
        if kind == "engine" and getattr(config, section).quantization:
            raise InputError(f"the run has images, and no engine serves a tower in FP8; remove {section}.quantization")


def check_family(model: ModelInfo, kind: Literal["trainer", "engine"], backend: str, cause: str, key: str) -> None:
    """Raises InputError, which starts with `cause`, unless the backend that `key` names reads this model's images."""
    if (family := model.whole_config.model_type) not in FAMILIES:
        raise InputError(
            f"{cause}, but {model.name} ({family}) can take only text here; the families that take images are "
            f"{', '.join(FAMILIES)}"
        )
    if family not in (known := getattr(find_backend(kind, backend), "image_families", ())):
        reads = f"reads them only with {', '.join(known)}, and not with {family}" if known else "reads none"
        instead = "fsdp" if kind == "trainer" else "vllm or builtin"
        raise InputError(f"{cause}, but the {kind} {backend} {reads}; set {key} to {instead}")


def largest_image(config: Config, model: ModelInfo, tasks: Sequence[Task]) -> int:
    """Returns how many tokens the largest image takes, or 0 for a run without images."""
    if not config.data.images:
        return 0
    size = max((file.size for task in tasks for file in task.images.values()), key=math.prod, default=_UNKNOWN_SIZE)
    return len(model.tokenizer.tokenize(image_text(model.name, scaled_size(size, config.data.max_image_pixels))))


def tower_line(config: Config) -> str:
    if not (config.data.images and config.trainer.ranks):
        return ""
    if config.trains_tower:
        return "trained, so the backward pass encodes each image again; trainer.freeze_tower saves that"
    return "frozen, as LoRA adapts only the decoder" if config.trainer.lora_rank else "frozen"

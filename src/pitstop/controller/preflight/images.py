"""Decides whether a run has images, refuses a model that cannot read them, and describes them."""

import math
from collections.abc import Sequence

from pitstop.config.schema import Config
from pitstop.errors import InputError
from pitstop.models.huggingface import ModelInfo, inspect_model
from pitstop.models.image_processor import image_text, load_processor
from pitstop.tasks.image_file import scaled_size
from pitstop.tasks.task import Task

_TRIAL_SIZES = ((96, 64), (640, 960))


def with_images(asked: Config, model: ModelInfo, tasks: Sequence[Task]) -> Config:
    """Returns the config with `data.images` on if any task has an image."""
    first = next((task for task in tasks if task.images), None)
    if not (first or asked.data.images):
        return asked
    cause = f"{first.where} has an image" if first else "data.images is set"
    if model.image_token is None:
        raise InputError(f"{cause}, but the model {asked.model} takes text only; use a vision-language model")
    load_processor(model.name)
    if name := asked.teacher.model:
        if inspect_model(name).image_token is None:
            raise InputError(f"{cause}, but the teacher {name} takes text only; use a vision-language model")
        if any(image_text(name, size) != image_text(model.name, size) for size in _TRIAL_SIZES):
            raise InputError(
                f"the teacher {name} gives an image other tokens than the model does. It scores the student's token "
                "ids, so choose one of the same family, with the same settings in its preprocessor_config.json"
            )
    return asked.model_copy(update={"data": asked.data.model_copy(update={"images": True})})


def images_line(config: Config, tasks: Sequence[Task]) -> str:
    """Says, for the printed plan, how many images the tasks have and how large they are."""
    if not config.data.images:
        return ""
    files = {name: file for task in tasks for name, file in task.images.items()}.values()
    line = "none in the tasks; the episodes may show some"
    if files:
        width, height = max((file.size for file in files), key=math.prod)
        line = f"{len(files):,} different ones, of up to {width:,} x {height:,} pixels, each read when it is needed"
    if most := config.data.max_image_pixels:
        scaled = sum(scaled_size(file.size, most) != file.size for file in files)
        line += f"; {f'{scaled:,}' if files else 'larger ones'} are scaled down to {most:,} pixels"
    if ignored := sorted({key for task in tasks for file in task.images.values() for key in file.ignored_keys}):
        line += f"; their {' and '.join(ignored)} in the data will be ignored, but data.max_image_pixels limits all"
    return line

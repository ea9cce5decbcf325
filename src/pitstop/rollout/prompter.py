"""Renders a run's first prompts, and knows the limits of its episodes. It runs none of the user's code."""

import sys
from collections import OrderedDict
from collections.abc import Sequence
from typing import Any

import numpy as np

from pitstop.config.schema import Config
from pitstop.errors import InputError
from pitstop.models.huggingface import ModelInfo
from pitstop.rollout.conversation import Bounds
from pitstop.stop_strings import Spelling, checked_strings
from pitstop.tasks.chat import Prompt, Renderer
from pitstop.tasks.chat.images import ImageTokens
from pitstop.tasks.task import Task

_CACHED_PROMPTS = 256  # the episodes of a group start together
_CACHED_WITH_IMAGES = 16  # these hold their images' bytes
_MARGIN = 8  # tokens; a server may refuse a prompt that ends this close to the end of the model's context


class Prompter:
    """Turns tasks into prompts that describe the run's tools. The controller checks and measures tasks with it."""

    def __init__(self, config: Config, model: ModelInfo, tool_schemas: Sequence[dict[str, Any]] = ()) -> None:
        settings = config.environment
        if settings.max_tokens and model.context and settings.max_tokens > model.context:
            raise InputError(f"environment.max_tokens is {settings.max_tokens}, but the model takes {model.context}")
        self.plain = not settings.multi_turn  # an episode is one reply
        served = (model.context or sys.maxsize) - (0 if self.plain else _MARGIN)
        self.context_tokens = context = min(served, settings.max_tokens or served)
        try:
            stop = checked_strings(config.rollout.stop, "rollout.stop")
        except ValueError as error:
            raise InputError(str(error)) from None
        self._bounds = Bounds(settings.max_turns, config.rollout.max_tokens, context, settings.max_tool_tokens, stop)
        images = ImageTokens(model, config.data.images, config.data.max_image_pixels)
        self.renderer = Renderer(
            model, config.data.system, tool_schemas, config.data.template_args, multi_turn=not self.plain, images=images
        )
        self._spelling = Spelling(model.tokenizer)
        own = [self._stop_token(given, model.config.vocab_size) for given in config.rollout.stop_tokens]
        self.stop_tokens = sorted({*self.renderer.stop_tokens, *own})
        self._prompts: OrderedDict[int, Prompt] = OrderedDict()

    def prompt(self, task: Task) -> np.ndarray:
        """Returns the first context. Raises InputError if it leaves no room for a reply."""
        tokens = self._rendered(task).tokens
        if self._bounds.room(tokens) < 1:
            raise InputError(
                f"{task.where}: the prompt's {len(tokens)} tokens leave no room for a reply in a context of "
                f"{self._bounds.context_tokens} (environment.max_tokens, or else the model's)"
            )
        return tokens

    def _stop_token(self, given: int | str, vocabulary: int) -> int:
        token = given if isinstance(given, int) else self._spelling.token_of(given)
        if token is None:
            raise InputError(
                f"rollout.stop_tokens has {given!r:.60}, which is not the text of one of the model's tokens; "
                "put it in rollout.stop, which takes any text"
            )
        if token >= vocabulary:
            raise InputError(f"rollout.stop_tokens has {given!r:.60}, but the model's tokens are 0 to {vocabulary - 1}")
        return token

    def _rendered(self, task: Task) -> Prompt:
        if id(task) not in self._prompts:
            self._prompts[id(task)] = self.renderer.render(task)  # it holds the task, so the id cannot be reused
            while len(self._prompts) > (_CACHED_WITH_IMAGES if task.images else _CACHED_PROMPTS):
                self._prompts.popitem(last=False)
        return self._prompts[id(task)]

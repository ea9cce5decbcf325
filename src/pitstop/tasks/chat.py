"""Turns a task into the tokens that the model is prompted with."""

from collections.abc import Sequence
from typing import Any

from pitstop.errors import InputError
from pitstop.models import ModelInfo
from pitstop.protocols import Sample
from pitstop.tasks.dataset import Message, Task, messages_of


class Chat:
    def __init__(self, model: ModelInfo, system: str | None, tools: Sequence[dict[str, Any]] = ()) -> None:
        self._tokenizer, self._system, self._tools = model.tokenizer, system, list(tools) or None

    def messages(self, task: Task) -> list[Message]:
        return messages_of(task, self._system)

    def text(self, task: Task) -> str:
        """Returns the prompt as the model reads it, with its special tokens spelled out."""
        return self._tokenizer.decode(self.encode(task), clean_up_tokenization_spaces=False)

    def encode(self, task: Task) -> list[int]:
        return self.encode_all([task])[0]

    def encode_all(self, tasks: Sequence[Task]) -> list[list[int]]:
        templated = bool(self._tokenizer.chat_template)
        try:
            texts = self._rendered(tasks) if templated else [self._plain(task) for task in tasks]
            return self._tokenizer(texts, add_special_tokens=not templated, return_attention_mask=False)["input_ids"]
        except Exception as error:
            if len(tasks) == 1:
                raise InputError(f"{tasks[0].where}: cannot render the prompt: {error}") from None
        return [self.encode(task) for task in tasks]  # to find the one at fault

    def completion(self, sample: Sample) -> str:
        tokens = sample.tokens[:-1] if sample.stopped else sample.tokens
        return self._tokenizer.decode(tokens, skip_special_tokens=True)

    def _rendered(self, tasks: Sequence[Task]) -> list[str]:
        chats = [self.messages(task) for task in tasks]
        return self._tokenizer.apply_chat_template(chats, tools=self._tools, add_generation_prompt=True, tokenize=False)

    def _plain(self, task: Task) -> str:
        if not isinstance(task.prompt, str):
            raise ValueError("it is a list of messages, but the model has no chat template")
        return "\n\n".join(filter(None, [self._system, task.prompt]))

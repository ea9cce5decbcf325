"""Turns a task into the tokens that the model is prompted with."""

from pitstop.errors import InputError
from pitstop.models import ModelInfo
from pitstop.tasks.dataset import Message, Task


class Chat:
    def __init__(self, model: ModelInfo, system: str | None) -> None:
        self._tokenizer, self._system = model.tokenizer, system
        self.stop_tokens = model.stop_tokens

    def messages(self, task: Task) -> list[Message]:
        """A task's own system turn stands. An empty `system` is still a turn: it displaces the template's default."""
        turns = [{"role": "user", "content": task.prompt}] if isinstance(task.prompt, str) else task.prompt
        if self._system is None or turns[0]["role"] == "system":
            return turns
        return [{"role": "system", "content": self._system}, *turns]

    def encode(self, task: Task) -> list[int]:
        try:
            if self._tokenizer.chat_template:
                text = self._tokenizer.apply_chat_template(
                    self.messages(task), add_generation_prompt=True, tokenize=False
                )
                return self._tokenizer.encode(text, add_special_tokens=False)
            if isinstance(task.prompt, str):
                return self._tokenizer.encode("\n\n".join(filter(None, [self._system, task.prompt])))
        except Exception as error:
            raise InputError(f"{task.where}: cannot render the prompt: {error}") from None
        raise InputError(f"{task.where}: the prompt is a list of messages, but the model has no chat template")

    def decode(self, tokens: list[int]) -> str:
        return self._tokenizer.decode(tokens, skip_special_tokens=True)

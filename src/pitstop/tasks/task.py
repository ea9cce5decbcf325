"""Defines a task, and the messages that its prompt stands for."""

from dataclasses import dataclass, field, replace
from typing import Any

from pitstop.tasks.image_file import ImageFiles

Message = dict[str, Any]


@dataclass(frozen=True, slots=True)
class Task:
    """Holds one row of the data: a prompt, and what the rewards need to judge a reply."""

    id: int  # its place among the tasks of all the files, from 0
    where: str  # file and line, for error messages
    prompt: str | list[Message]  # as the file has it, or made from several of its columns
    answer: Any
    columns: dict[str, Any]  # the whole row; a column that only other rows have is None
    taken_from: tuple[str, ...] = ()  # the columns from which the other fields come; a dot reaches into one
    tools: tuple[dict[str, Any], ...] = ()  # schemas from the row's `tools`, for the chat template
    template_args: dict[str, Any] = field(default_factory=dict)  # data.template_args, then the row's own
    system: str | None = None  # from the row's `system`
    set_name: str | None = None  # of a validation task, the name that `data.eval` gives its set
    images: ImageFiles = field(default_factory=dict)  # those whose marks its messages have


def turns_of(prompt: str | list[Message]) -> list[Message]:
    """Returns a prompt as messages. Text is one message of the user's."""
    return [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt


def messages_of(task: Task, system: str | None) -> list[Message]:
    """Returns the prompt's turns. The system turn is the first given: the prompt's own, the row's, or `system`.

    An empty `system` is still a turn: it displaces the template's default.
    """
    system, turns = task.system or system, turns_of(task.prompt)
    if system is None or turns[0]["role"] == "system":
        return turns
    return [{"role": "system", "content": system}, *turns]


def with_observation(task: Task, observation: str) -> Task:
    """Returns the task with that text at the end of its last message."""
    if not observation:
        return task
    if isinstance(task.prompt, str):
        return replace(task, prompt=task.prompt + observation)
    *earlier, last = task.prompt
    return replace(task, prompt=[*earlier, last | {"content": (last.get("content") or "") + observation}])

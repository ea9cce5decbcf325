"""Plays each episode with the program of `environment.command`."""

import math
import os
import re
import tempfile
from pathlib import Path
from typing import Any

import msgspec

from pitstop.config.schema import Config
from pitstop.errors import InputError
from pitstop.rollout.agent import Access
from pitstop.rollout.failures import EpisodeError
from pitstop.rollout.programs.keeper import REWARD_VARIABLE
from pitstop.rollout.programs.runner import ProgramRunner, found_program
from pitstop.tasks.task import Task, messages_of

_SCRIPT = re.compile(r"(?!-)[\w./-]+\.(py|[cm]?[jt]s|sh|rb|pl|jar)")


class CommandAgent:
    """Gives the program its task as JSON on standard input, and reads its reward from a file."""

    def __init__(self, config: Config) -> None:
        program, *arguments = config.environment.argv
        self._argv = [found_program(program, "environment.command"), *arguments]
        if arguments and _SCRIPT.fullmatch(script := arguments[0]) and not (script[0] == "/" and Path(script).exists()):
            raise InputError(f"environment.command runs {script}, which does not exist")
        self._label, self._system = f"the command {config.environment.program_name}", config.data.system
        self._runner = ProgramRunner(config)

    async def __call__(self, task: Task, access: Access) -> float | None:
        with tempfile.TemporaryFile() as stdin:
            stdin.write(_encoded(task, self._system))
            stdin.seek(0)
            ending = await self._runner.run(self._argv, _variables(access), stdin.fileno())
        problem = ending.failure
        if not problem:
            try:
                return _reward(ending.reward)
            except ValueError:
                problem = f"wrote no finite number to {REWARD_VARIABLE}: {ending.reward!r:.60}"
        raise EpisodeError(f"{self._label} {problem}\n  on {task.where}{ending.last_lines}")


def _encoded(task: Task, system: str | None) -> bytes:
    fields = {
        "id": task.id,
        "prompt": task.prompt,
        "messages": messages_of(task, system),
        "answer": task.answer,
        "tools": task.tools,
        "columns": task.columns,
    }
    if task.images:
        fields["images"] = {file.mark: file.data_url() for file in task.images.values()}
    return msgspec.json.encode(fields, enc_hook=_encodable) + b"\n"


def _encodable(value: Any) -> float | str:
    return float(value) if isinstance(value, float) else str(value)


def _variables(access: Access) -> dict[str, str]:
    return {
        "OPENAI_BASE_URL": access.base_url,
        "OPENAI_API_BASE": access.base_url,  # LangChain and LiteLLM read this one
        "OPENAI_API_KEY": access.api_key,
        "OPENAI_MODEL": access.model,
        "ANTHROPIC_BASE_URL": access.base_url.removesuffix("/v1"),
        "ANTHROPIC_API_KEY": access.api_key,
        "ANTHROPIC_MODEL": access.model,
        # That library would send every episode to OpenAI.
        "OPENAI_AGENTS_DISABLE_TRACING": os.environ.get("OPENAI_AGENTS_DISABLE_TRACING", "1"),
    }


def _reward(text: str | None) -> float | None:
    if text is None:
        return None
    if not math.isfinite(reward := float(text)):
        raise ValueError(text)
    return reward

"""Reads the tasks of `environment.verifiers`, and plays them, through a process that has that library."""

import asyncio
import itertools
import json
import os
import re
import socket
import subprocess
import sys
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

from pitstop.concurrency import cancel, event_loop_on_a_thread
from pitstop.config.schema import TASKSET, TASKSET_RANGE, Config
from pitstop.errors import InputError
from pitstop.rollout.agent import Access
from pitstop.rollout.failures import EpisodeError, returned_reward
from pitstop.rollout.programs.runner import ProgramRunner, found_program
from pitstop.tasks.data.sources import Sources
from pitstop.tasks.task import Task

_VERSION = "import importlib.metadata as m; print(m.version('verifiers'))"
_RELEASE = "0.4"  # the host relies on parts of it that are not public


class TasksetError(Exception):
    """The taskset has raised, or its process has ended."""


class VerifiersAgent:
    """Plays episodes in verifiers, whose harness calls the gateway. All share a process, which is replaced if lost."""

    def __init__(self, config: Config) -> None:
        self._config, self._runner = config, ProgramRunner(config)
        self._process: _HostProcess | None = None

    async def __call__(self, task: Task, access: Access) -> float | None:
        if not self._process or self._process.ended:
            self._process = _HostProcess(self._config, self._runner)
        try:
            reward = await self._process.call("play", data=task.columns, **asdict(access))
        except TasksetError as error:
            raise EpisodeError(f"{_label(self._config)} failed: {error}\n  on {task.where}") from None
        return returned_reward(_label(self._config), reward, task)


def taskset_tasks(config: Config, *sources: Sources | Mapping[str, Sources]) -> list[list[Task]]:
    """Returns the tasks that each of `sources`, such as `data.train`, names. Raises InputError for any mistake."""
    ranges = [_ranges(each) for each in sources]
    _check_release(_python(config))

    async def listed() -> list[list[Task]]:
        runner = ProgramRunner(config)
        process = _HostProcess(config, runner)
        try:
            return [await _tasks(config, process, some) for some in ranges]
        except TasksetError as error:
            raise InputError(f"{_label(config)} cannot be used: {error}") from None
        finally:
            await process.end()
            runner.close()

    with event_loop_on_a_thread() as run:  # the caller may have a loop of its own on this one
        return run(listed())


def _ranges(sources: Sources | Mapping[str, Sources]) -> list[tuple[str | None, re.Match[str]]]:
    """Returns each range of the taskset that is named, with the name of its set."""
    found = []
    for name, some in sources.items() if isinstance(sources, Mapping) else [("", sources)]:
        for source in map(str, [some] if isinstance(some, str | Path) else some):
            if not (part := TASKSET_RANGE.fullmatch(source)):
                raise InputError(
                    f"with environment.verifiers the tasks come from the taskset, and not from {source}; "
                    f"write {TASKSET}, or a range such as {TASKSET}[:100]"
                )
            found.append((name or None, part))
    return found


async def _tasks(config: Config, process: "_HostProcess", ranges: list[tuple[str | None, re.Match[str]]]) -> list[Task]:
    tasks: list[Task] = []
    for set_name, part in ranges:
        edges = {edge: text and int(text) for edge, text in part.groupdict().items()}
        if not (rows := await process.call("tasks", **edges)):
            raise TasksetError(f"{part.string} has no tasks")
        for row in rows:
            data = row["data"]
            task = Task(
                id=len(tasks),
                where=f"{_label(config)}, task {data['idx']}",
                prompt=row["prompt"],
                answer=data.get("answer"),
                columns=data,
                taken_from=tuple(data),
                template_args=config.data.template_args,
                system=data["system_prompt"],
                set_name=set_name,
            )
            tasks.append(task)
    return tasks


class _HostProcess:
    """Starts `verifiers_host.py`, and carries calls to it."""

    def __init__(self, config: Config, runner: ProgramRunner) -> None:
        self._numbers = itertools.count()
        self._unsent: asyncio.Queue[Any] = asyncio.Queue()
        self._answers: dict[int, asyncio.Future[Any]] = {}
        self._life = asyncio.create_task(self._live(config, runner))

    @property
    def ended(self) -> bool:
        return self._life.done()

    async def end(self) -> None:
        await cancel(self._life)

    async def call(self, method: str, **arguments: Any) -> Any:
        number = next(self._numbers)
        answer = self._answers[number] = asyncio.get_running_loop().create_future()
        self._unsent.put_nowait([number, method, arguments])
        try:
            await asyncio.wait([answer, self._life], return_when=asyncio.FIRST_COMPLETED)
        finally:
            if self._answers.pop(number, None):
                self._unsent.put_nowait([number])
        result, error = answer.result() if answer.done() else (None, self._life.result())
        if error:
            raise TasksetError(error)
        return result

    async def _live(self, config: Config, runner: ProgramRunner) -> str:
        """Runs the process, and says how it has ended."""
        ours, theirs = socket.socketpair()
        with theirs:
            reader, writer = await asyncio.open_unix_connection(sock=ours, limit=sys.maxsize)
            writer.write(json.dumps(_settings(config)).encode() + b"\n")
            carriers = asyncio.create_task(self._send(writer)), asyncio.create_task(self._receive(reader))
            argv = [_python(config), "-P", str(Path(__file__).with_name("verifiers_host.py"))]
            try:
                ending = await runner.run(argv, _variables(config), theirs.fileno())
            finally:
                writer.transport.abort()
                await cancel(*carriers)
        return f"its process {ending.failure or 'has exited'}{ending.last_lines}"

    async def _send(self, writer: asyncio.StreamWriter) -> None:
        while True:
            writer.write(json.dumps(await self._unsent.get()).encode() + b"\n")

    async def _receive(self, reader: asyncio.StreamReader) -> None:
        async for line in reader:
            number, result, error = json.loads(line)
            with suppress(KeyError):  # it was cancelled
                self._answers.pop(number).set_result((result, error))


def _label(config: Config) -> str:
    return f"the taskset {_taskset(config).name}"


def _taskset(config: Config) -> Path:
    """Returns the taskset's name, which is absolute if it is a file or a folder."""
    return Path(str(config.environment.verifiers).removesuffix(".py"))


def _python(config: Config) -> str:
    return found_program(config.environment.verifiers_python or sys.executable, "environment.verifiers_python")


def _check_release(python: str) -> None:
    version = subprocess.run([python, "-P", "-c", _VERSION], capture_output=True, text=True).stdout.strip()
    if not version.startswith(f"{_RELEASE}."):
        raise InputError(
            f"{python} {f'has verifiers {version}' if version else 'lacks verifiers'}; run pip install "
            f"'verifiers=={_RELEASE}.*' in an environment of its own, and name that in environment.verifiers_python"
        )


def _settings(config: Config) -> dict[str, Any]:
    tables: dict[str, Any] = {}
    for key, value in json.loads(json.dumps(config.environment.verifiers_args, default=str)).items():
        *outer, name = key.split(".")  # as a command line gives it
        table = tables
        for part in outer:
            table = table.setdefault(part, {})
        table[name] = value
    return {"taskset": _taskset(config).name, "settings": tables, "max_turns": config.environment.max_turns}


def _variables(config: Config) -> dict[str, str]:
    def first_in(variable: str, folder: Path) -> dict[str, str]:
        return {variable: os.pathsep.join(filter(None, [str(folder), os.environ.get(variable)]))}

    variables = {"UV_PYTHON_DOWNLOADS": "never"} | first_in("PATH", Path(_python(config)).parent)
    if (taskset := _taskset(config)).is_absolute():  # its tool servers import it too
        variables |= first_in("PYTHONPATH", taskset.parent)
    return variables

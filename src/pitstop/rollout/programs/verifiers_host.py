"""Lists and plays a verifiers taskset, for `verifiers.py`. It runs as a script, under the Python that has verifiers.

Its standard input is a socket that carries lines of JSON both ways. The first has the settings. Each later one is a
call, `[number, method, arguments]`, which is answered by `[number, result, error]`, or `[number]`, which cancels it.
"""

import asyncio
import copy
import itertools
import json
import os
import shutil
import socket
import statistics
import sys
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack
from pathlib import Path
from typing import Any

import verifiers.v1 as vf
from verifiers.v1.configs.agent import agent_config_fields
from verifiers.v1.dialects.chat import message_to_wire
from verifiers.v1.harnesses.utils.launch import CHAT_PROGRAM_SOURCE
from verifiers.v1.interception.server import InterceptionServer
from verifiers.v1.mcp import launch
from verifiers.v1.runtimes import subprocess as runtimes
from verifiers.v1.utils.compile import resolve_runtime_config, validate_pairing


class GatewayConfig(vf.EvalClientConfig):
    """Says where one episode's calls go. verifiers would read a key from a variable, of which a process has one."""

    api_key_var: str = "PITSTOP_NO_KEY"
    episode_key: str = ""


class Host:
    """Holds the taskset's environment, whose one agent is played by the model that is trained."""

    def __init__(self, taskset: str, settings: dict[str, Any], max_turns: int, resources: AsyncExitStack) -> None:
        config = vf.resolve_env_config(settings | {"taskset": settings.get("taskset", {}) | {"id": taskset}})
        agents = agent_config_fields(config)
        trained = [name for name, agent in agents.items() if agent.client is None]
        if len(trained) != 1:
            raise ValueError(
                f"Pitstop plays one agent of an environment, and this one has {len(trained)} without a client "
                f"({', '.join(agents)}); give the others a model and a client in environment.verifiers_args"
            )
        for name, agent in agents.items():
            setattr(config, name, _with_safe_defaults(agent, taskset))
        self._role = trained[0]
        agent = getattr(config, self._role)
        agent.max_turns = min(max_turns, agent.max_turns or max_turns)  # it scores an episode only at its own limit
        self._env, self._agent, self._resources = vf.load_environment(config), agent, resources
        self._serving: asyncio.Task[None] | None = None

    async def tasks(self, start: int | None, stop: int | None) -> list[dict[str, Any]]:
        """Returns that range of the tasks, and raises if the agent cannot play them."""
        taskset = self._env.taskset
        from_the_end = min(start or 0, stop or 0) < 0
        if not taskset.bounded and (stop is None or from_the_end):
            raise ValueError("it has no end; name a range of its tasks, as in data.train = 'taskset[:1000]'")
        tasks = list(itertools.islice(taskset, None if from_the_end else stop))[start:stop]
        harness = vf.load_harness(self._agent.harness)
        for task in tasks:
            validate_pairing(harness, type(task), resolve_runtime_config(self._agent.runtime, task))
        return [{"prompt": _prompt_of(task), "data": task.data.model_dump(mode="json")} for task in tasks]

    async def play(self, data: dict[str, Any], base_url: str, api_key: str, model: str) -> float | None:
        """Plays one episode, and returns the mean reward of the agent's runs in it, or None if it has given none."""
        env = self._env
        self._serving = self._serving or asyncio.create_task(self._resources.enter_async_context(env.serving()))
        await asyncio.shield(self._serving)
        kind = type(env.taskset).task_type()
        task = kind(kind.data_type().model_validate(data), env.config.taskset.task)  # as verifiers' own server does
        context = vf.ModelContext(model, GatewayConfig(base_url=base_url, episode_key=api_key))
        episode = await env.run_episode(task, context)
        if not env.complete(episode):
            errors = [*episode.errors, *(error for trace in episode.traces for error in trace.errors)]
            raise RuntimeError("; ".join(f"{error.type}: {error.message}" for error in errors))
        rewards = [trace.reward for trace in episode.by_agent.get(self._role, []) if trace.rewards]
        return statistics.fmean(rewards) if rewards else None


def _with_safe_defaults(agent: Any, taskset: str) -> Any:
    """Replaces two defaults of verifiers: a hosted sandbox, and a shell for the model where there is no sandbox."""
    runtime = agent.runtime if "runtime" in agent.model_fields_set else vf.SubprocessConfig()
    harness = agent.harness or vf.default_agent_harness(taskset)
    if not agent.harness and harness.id == "bash" and runtime.type == "subprocess":
        harness = vf.harness_config_type("null")(id="null")
    return agent.model_copy(update={"runtime": runtime, "harness": harness})


def _prompt_of(task: Any) -> str | list[dict[str, Any]]:
    prompt = task.data.prompt
    if isinstance(prompt, list):
        return list(map(message_to_wire, prompt))
    return prompt or task.data.name or f"task {task.data.idx}"  # the environment opens the conversation


def _share_connections() -> None:
    """Gives all episodes one pool of connections. verifiers would keep a client for each key, for good."""
    client_for = InterceptionServer._client

    def client(server: Any, config: Any) -> Any:
        if not isinstance(config, GatewayConfig):
            return client_for(server, config)
        own = copy.copy(client_for(server, GatewayConfig(base_url=config.base_url)))
        own.api_key = config.episode_key
        return own

    InterceptionServer._client = client


def _keep_to_this_machine() -> None:
    """Puts the episodes' folders in this process's, and runs verifiers' chat program without installing anything."""
    runtimes.CACHE_DIR = Path.cwd()
    chat_program = Path.cwd() / "chat.py"
    chat_program.write_text(CHAT_PROGRAM_SOURCE)
    prepare = runtimes.SubprocessRuntime.prepare_uv_script

    async def prepared(runtime: Any, script: str | bytes, *arguments: Any, **options: Any) -> list[str]:
        if script == CHAT_PROGRAM_SOURCE:  # verifiers itself requires all that it imports
            return [sys.executable, str(chat_program)]
        if not shutil.which("uv"):  # verifiers would download an installer, and run it
            raise RuntimeError(f"the taskset runs a script with uv; run {sys.executable} -m pip install uv")
        return await prepare(runtime, script, *arguments, **options)

    runtimes.SubprocessRuntime.prepare_uv_script = prepared


def _remove_port_files() -> None:
    """Removes the file in /tmp through which a tool server tells its port. verifiers would leave one for each."""
    read_port = launch._read_back_port

    async def port(runtime: Any, path: str) -> int:
        try:
            return await read_port(runtime, path)
        finally:
            Path(path).unlink(missing_ok=True)

    launch._read_back_port = port


async def main() -> None:
    link = socket.socket(fileno=os.dup(0))
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)  # for the programs that verifiers starts
    reader, writer = await asyncio.open_unix_connection(sock=link, limit=sys.maxsize)
    calls: dict[int, asyncio.Task[None]] = {}

    async def answer(number: int, method: Callable[..., Awaitable[Any]], arguments: dict[str, Any]) -> None:
        try:
            outcome = [number, await method(**arguments), None]
        except Exception as error:
            outcome = [number, None, str(error) or repr(error)]
        finally:
            del calls[number]
        writer.write(json.dumps(outcome).encode() + b"\n")

    _share_connections()
    _keep_to_this_machine()
    _remove_port_files()
    async with AsyncExitStack() as resources:
        try:
            host = Host(**json.loads(await reader.readline()), resources=resources)
        except (ValueError, ImportError) as error:
            print(error, file=sys.stderr, flush=True)
            os._exit(1)
        async for line in reader:
            number, *call = json.loads(line)
            if call:
                calls[number] = asyncio.create_task(answer(number, getattr(host, call[0]), call[1]))
            elif number in calls:
                calls[number].cancel()


if __name__ == "__main__":
    asyncio.run(main())

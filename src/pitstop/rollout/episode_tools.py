"""Gives each episode its tools: the run's functions, and its own instances of classes and its own MCP servers."""

import asyncio
import importlib.util
import os
import tempfile
from collections.abc import AsyncIterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from typing import Any

import msgspec

from pitstop.config.schema import EnvironmentConfig
from pitstop.errors import InputError
from pitstop.rollout.failures import EpisodeError
from pitstop.rollout.tool_host import ToolHost
from pitstop.tasks.clock import Overdue
from pitstop.tasks.forks import Died, Fork, Nursery
from pitstop.tasks.image_file import ImageFiles
from pitstop.tasks.mcp.servers import McpServer, ServerError, read_servers
from pitstop.tasks.saved_instance import SavedInstance
from pitstop.tasks.session import ToolCall
from pitstop.tasks.task import Task
from pitstop.tasks.tool_classes import ToolClass, class_of
from pitstop.tasks.tools import Toolbox, ToolResult, failure, names_in
from pitstop.user_code import load_function

_GRACE_S = 6.0  # for a call that has been interrupted to return
_STARTS_PER_CORE = 2  # of servers at once, so that they do not slow each other into their time limit


class EpisodeTools:
    """Runs one episode's calls. It raises EpisodeError once the episode's state is lost."""

    def __init__(self, functions: Toolbox, names: list[str], task: Task, host: Fork | None = None) -> None:
        self.timeout_s = functions.timeout_s
        self._functions, self._names, self._task, self._host = functions, names, task, host
        self._turn = asyncio.Lock()  # an environment may make calls side by side, and each has its whole limit

    async def reset(self) -> tuple[str, ImageFiles]:
        """Makes the instances, and returns the text and the images that they add to the prompt."""
        return await self.ask("reset", "reset", self._task) if self._host else ("", {})

    async def run(self, call: ToolCall) -> ToolResult:
        if call.error or call.name in names_in(self._functions.schemas):
            return await self._functions.run(call)
        if call.name not in self._names:
            return failure(f"there is no tool {call.name!r}; the tools are: {', '.join(self._names)}")
        try:
            return await self.ask(f"a call of {call.name}", "run", call)
        except RecursionError:
            return failure(f"{call.name}: the arguments are nested too deeply")

    async def score(self) -> tuple[list[float], SavedInstance | None]:
        """Returns the instances' rewards, and the first instance as rewards get it."""
        return await self.ask("get_reward", "score", self._task) if self._host else ([], None)

    async def ask(self, doing: str, method: str, *arguments: Any) -> Any:
        """Calls the episode's `ToolHost`. `doing` is what an error calls that."""
        assert self._host
        try:
            async with self._turn:
                return await self._host.call(method, *arguments, patience_s=self.timeout_s + _GRACE_S)
        except Overdue:
            problem = f"{doing} took more than {self.timeout_s:g} s (environment.tool_timeout_s)"
        except Died as error:
            problem = f"the process of the episode's tools {error} in {doing}"
        except ServerError as error:
            problem = str(error)
        raise EpisodeError(f"{problem}\n  on {self._task.where}")


class RunTools:
    """Imports a run's tools, and opens them for each episode."""

    def __init__(self, settings: EnvironmentConfig, servers: Sequence[McpServer] = (), images: bool = False) -> None:
        """`servers` are those that `listed_servers` has returned. `images` is `data.images`."""
        self.timeout_s, self._servers = settings.tool_timeout_s, servers
        loaded = [(spec, load_function(spec, "tool")) for spec in settings.tools]
        self.classes = [ToolClass(each, spec.rpartition(":")[2]) for spec, each in loaded if class_of(each)]
        self._functions = Toolbox([spec for spec, each in loaded if not class_of(each)], self.timeout_s)
        owners = [("a function", self._functions.schemas)]
        owners += [(f"the class {each.name}", each.schemas) for each in self.classes]
        owners += [(str(each), each.schemas) for each in servers]
        _check_names(owners)
        self.schemas = [schema for _, schemas in owners for schema in schemas]
        self._open = asyncio.Semaphore(settings.max_instances)
        self._starting = asyncio.Semaphore(_STARTS_PER_CORE * len(os.sched_getaffinity(0)))
        self._nursery: Nursery | None = None
        if servers:
            importlib.import_module("pitstop.tasks.mcp.client")  # once, and not in each fork
        if self.classes or servers:
            self._nursery = Nursery(lambda _: ToolHost(self.classes, servers, self.timeout_s, images), daemons=False)

    def close(self) -> None:
        """Ends the processes of all tools."""
        self._functions.close()
        if self._nursery:
            self._nursery.close()

    @asynccontextmanager
    async def opened(self, task: Task) -> AsyncIterator[EpisodeTools]:
        """Gives tools whose state no other episode has had. It waits while `environment.max_instances` are open."""
        if not self._nursery:
            yield EpisodeTools(self._functions, names_in(self.schemas), task)
            return
        async with self._open, AsyncExitStack() as stack:
            folder = stack.enter_context(_folder()) if self._servers else ""
            host = await stack.enter_async_context(_hosted(self._nursery, self.timeout_s))
            tools = EpisodeTools(self._functions, names_in(self.schemas), task, host)
            for number, server in enumerate(self._servers):
                async with self._starting:
                    await tools.ask(f"the start of {server}", "connect", number, folder)
            yield tools


async def tool_classes(specs: Sequence[str]) -> dict[str, bool]:
    """Says, for each class among the tools, whether it gives a reward. It imports them in a process of their own."""
    if not specs:
        return {}
    nursery = Nursery(lambda _: None)
    try:
        return await (await nursery.fork("tools-trial")).request(_classes_among, specs)
    except Died as error:
        raise InputError(f"the process that imports the environment and the tools {error}") from None
    finally:
        nursery.close()


def _classes_among(specs: Sequence[str]) -> dict[str, bool]:
    kinds = {spec: class_of(load_function(spec, "tool")) for spec in specs}
    return {spec: hasattr(kind, "get_reward") for spec, kind in kinds.items() if kind}


async def listed_servers(settings: EnvironmentConfig) -> list[McpServer]:
    """Starts each MCP server once, and returns it with its tools. Raises InputError for one that does not work."""
    if not (servers := read_servers(settings.mcp_entries)):
        return []
    if not importlib.util.find_spec("mcp"):
        raise InputError("environment.mcp needs the MCP SDK: pip install 'pitstop-rl[mcp]'")
    timeout_s, listed = settings.tool_timeout_s, []
    nursery = Nursery(lambda _: ToolHost([], servers, timeout_s), daemons=False)
    try:
        with _folder() as folder:
            async with _hosted(nursery, timeout_s) as host:
                for number, server in enumerate(servers):
                    await host.request("connect", number, folder)
                    listed.append(msgspec.structs.replace(server, schemas=await host.request("schemas", number)))
    except ServerError as error:
        raise InputError(str(error)) from None
    except Died as error:
        raise InputError(f"the process that lists the tools of environment.mcp {error}") from None
    finally:
        nursery.close()
    return listed


@asynccontextmanager
async def _hosted(nursery: Nursery, timeout_s: float) -> AsyncIterator[Fork]:
    """Gives a new process, lets it clean up afterwards, and then ends it with all that it has started."""
    host, patience_s = await nursery.fork("episode-tools"), timeout_s + _GRACE_S
    try:
        yield host
    except asyncio.CancelledError:  # it may be in the middle of a call, and the run may be ending
        patience_s = 1.0
        raise
    finally:
        try:
            with suppress(Died, Overdue):
                await host.call("close", patience_s=patience_s)
        finally:
            host.kill()


def _folder() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="pitstop-mcp-", ignore_cleanup_errors=True)


def _check_names(owners: Sequence[tuple[str, list[dict[str, Any]]]]) -> None:
    seen: dict[str, str] = {}
    for owner, schemas in owners:
        for name in names_in(schemas):
            if name in seen:
                raise InputError(
                    f"two tools are named {name}, of {seen[name]} and of {owner}; the model calls each by its name, "
                    "so rename or remove one"
                )
            seen[name] = owner

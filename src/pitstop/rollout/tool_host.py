"""Runs in the process of one episode's tools: it holds their instances and their MCP servers.

No other episode ever has that process, so even the variables of a class or of a module are the episode's own.
"""

import functools
import gc
import tempfile
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

from pitstop.rollout.failures import raised_by, returned_reward
from pitstop.tasks.clock import Cancelled, Clock, Overdue
from pitstop.tasks.forks import awaited
from pitstop.tasks.image_file import ImageFiles
from pitstop.tasks.mcp.servers import McpServer
from pitstop.tasks.saved_instance import SavedInstance
from pitstop.tasks.session import ToolCall
from pitstop.tasks.task import Task
from pitstop.tasks.tool_classes import ToolClass, entered, observation_of
from pitstop.tasks.tools import Tool, ToolResult, failure, names_in

if TYPE_CHECKING:
    from pitstop.tasks.mcp.client import Connection


class ToolHost:
    """Answers a rollout worker's calls. Its methods are plain, so that the user's code may start an event loop."""

    def __init__(
        self, classes: Sequence[ToolClass], servers: Sequence[McpServer], timeout_s: float, images: bool = False
    ) -> None:
        """`images` says whether the model gets those that servers return."""
        self._classes, self._servers, self._timeout_s, self._images = classes, servers, timeout_s, images
        self._instances: dict[ToolClass, Any] = {}
        self._connections: list[Connection] = []
        self._stack = ExitStack()

    def connect(self, number: int, folder: str) -> None:
        """Starts one of the servers, in a new folder within `folder`."""
        from pitstop.tasks.mcp.client import Connection

        connection = Connection(self._servers[number], tempfile.mkdtemp(dir=folder), self._timeout_s)
        awaited(connection.open())
        self._connections.append(connection)
        self._stack.callback(lambda: awaited(connection.close()))

    def schemas(self, number: int) -> list[dict[str, Any]]:
        return awaited(self._connections[number].schemas())

    def reset(self, task: Task) -> tuple[str, ImageFiles]:
        """Makes the instances, and returns the text and the images that they add to the prompt."""
        images: ImageFiles = {}

        def started(kind: ToolClass) -> str:
            instance = self._instances[kind] = kind.factory()
            entered(instance, self._stack)
            return observation_of(instance, task, images)

        return "".join(_blamed(kind, task, functools.partial(started, kind)) for kind in self._classes), images

    def run(self, call: ToolCall) -> ToolResult:
        """Runs a call. One that takes too long is interrupted, and the state stays as it has left it."""
        for connection in self._connections:
            if call.name in names_in(connection.server.schemas):
                return awaited(connection.run(call, self._images))
        [instance] = (each for kind, each in self._instances.items() if call.name in names_in(kind.schemas))
        tool, clock = Tool(getattr(instance, call.name), call.name), Clock(self._timeout_s)
        try:
            if tool.is_async:
                return awaited(clock.run(tool.run_async(call.arguments)))
            return clock.call(lambda: tool.run(call.arguments))
        except Overdue as error:
            return failure(f"{call.name} {error}")
        except Cancelled:
            return failure(f"{call.name} was cancelled")

    def score(self, task: Task) -> tuple[list[float], SavedInstance | None]:
        """Returns the instances' rewards, and the first instance as rewards get it."""

        def reward(kind: ToolClass) -> float | None:
            result = _blamed(kind, task, lambda: awaited(self._instances[kind].get_reward()))
            return returned_reward(f"{kind.name}.get_reward", result, task)

        rewards = [reward(kind) for kind in self._classes if kind.gives_reward]
        saved = SavedInstance.of(self._instances[self._classes[0]]) if self._classes else None
        return [each for each in rewards if each is not None], saved

    def close(self) -> None:
        """Lets the instances and the servers clean up. An error in that does not undo the episode."""
        try:
            self._stack.close()
        except Exception as error:
            print(f"warning: cleaning up an episode's tools raised {error!r}", flush=True)
        self._instances.clear()
        gc.collect()


def _blamed(kind: ToolClass, task: Task, step: Callable[[], Any]) -> Any:
    try:
        return step()
    except BaseException as error:  # some libraries' timeouts are not Exceptions
        made = getattr(kind.factory, "func", kind.factory)
        raise raised_by(f"the class {kind.name}", made, error, task) from None

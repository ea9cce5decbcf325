"""Holds a session with one MCP server, through the official SDK, and turns its results into text for the model."""

import asyncio
import logging
import os
import tempfile
from contextlib import AsyncExitStack
from typing import Any

import httpx2
import pydantic
from mcp import Client, StdioServerParameters, stdio_client, types
from mcp.client.streamable_http import streamable_http_client
from mcp.shared.exceptions import ConnectionClosedError, MCPError, SessionNotFoundError

from pitstop.errors import InputError
from pitstop.tasks.data.json_rows import decoded_if_json
from pitstop.tasks.image_file import ImageFile, ImageFiles
from pitstop.tasks.mcp.servers import McpServer, ServerError
from pitstop.tasks.session import ToolCall
from pitstop.tasks.tools import ToolResult, failure, success

_LOG_BYTES = 1000  # of a server's standard error, in a message


class Connection:
    """Starts a server or opens a session with one. A task of its own holds that, since the SDK's scopes need one."""

    def __init__(self, server: McpServer, folder: str, timeout_s: float) -> None:
        """A command runs in `folder`, unless it has a `cwd`."""
        self.server, self._folder, self._timeout_s = server, folder, timeout_s
        self._log = tempfile.TemporaryFile("w+")  # noqa: SIM115
        self._closing = asyncio.Event()
        logging.getLogger("mcp").setLevel(logging.CRITICAL)  # or each episode would print the same tracebacks

    async def open(self) -> None:
        self._client: asyncio.Future[Client] = asyncio.get_running_loop().create_future()
        self._holder = asyncio.create_task(self._hold())
        if not await self._in_time(self._client, "did not start"):
            raise self._error(f"did not start within {self._timeout_s:g} s (environment.tool_timeout_s)")

    async def close(self) -> None:
        self._closing.set()
        await asyncio.wait([self._holder])

    async def schemas(self) -> list[dict[str, Any]]:
        """Returns its tools as a chat template takes them."""
        listing = asyncio.create_task(self._tools())
        if not await self._in_time(listing, "ended before it listed its tools"):
            raise self._error(f"did not list its tools within {self._timeout_s:g} s (environment.tool_timeout_s)")
        if error := listing.exception():
            raise self._error("did not list its tools", error)
        if not listing.result():
            raise self._error("has no tools")
        return list(map(_schema_of, listing.result()))

    async def run(self, call: ToolCall, with_images: bool) -> ToolResult:
        """Raises ServerError if the server is gone, and with it the episode's state."""
        [schema] = (each["function"] for each in self.server.schemas if each["function"]["name"] == call.name)
        kinds = schema["parameters"]["properties"]
        arguments = {k: v if _takes_text(kinds.get(k)) else decoded_if_json(v) for k, v in call.arguments.items()}
        calling = asyncio.create_task(self._client.result().call_tool(call.name, arguments))
        if not await self._in_time(calling, f"was lost in a call of {call.name}"):
            return failure(f"{call.name} did not finish within {self._timeout_s:g} s")
        try:
            return _result_of(calling.result(), call.name, with_images)
        except (ConnectionClosedError, SessionNotFoundError) as error:
            raise self._error(f"was lost in a call of {call.name}", error) from None
        except (MCPError, RuntimeError, pydantic.ValidationError, ValueError, InputError) as error:
            return failure(f"{call.name}: {error}")

    async def _in_time(self, work: asyncio.Future[Any], if_lost: str) -> bool:
        """Says whether the work is done within the limit, and cancels it if not."""
        await asyncio.wait([work, self._holder], timeout=self._timeout_s, return_when=asyncio.FIRST_COMPLETED)
        late = work.cancel()
        if late and self._holder.done():
            raise self._error(if_lost, self._holder.result())
        return not late

    async def _hold(self) -> Exception | None:
        """Keeps the session until `close`, or returns what has ended it."""
        try:
            async with AsyncExitStack() as stack:
                self._client.set_result(await stack.enter_async_context(await self._new_client(stack)))
                await self._closing.wait()
        except Exception as error:
            return error
        return None

    async def _new_client(self, stack: AsyncExitStack) -> Client:
        server = self.server
        if server.url:
            http = await stack.enter_async_context(httpx2.AsyncClient(headers=server.headers, timeout=None))
            # The protocol's later versions have no sessions, by which a server would tell episodes apart.
            transport = streamable_http_client(server.url, http_client=http)
            return Client(transport, mode="legacy", validate_tool_results=False)
        # The SDK adds only a few harmless variables of ours, such as PATH and HOME.
        variables = {"TMPDIR": self._folder} | {name: str(value) for name, value in server.env.items()}
        command = StdioServerParameters(
            command=server.command, args=server.args, env=variables, cwd=server.cwd or self._folder
        )
        return Client(stdio_client(command, self._log), validate_tool_results=False)

    async def _tools(self) -> list[types.Tool]:
        page = await self._client.result().list_tools()
        tools = list(page.tools)
        while page.next_cursor:
            page = await self._client.result().list_tools(cursor=page.next_cursor)
            tools += page.tools
        return tools

    def _error(self, what: str, cause: BaseException | None = None) -> ServerError:
        while isinstance(cause, BaseExceptionGroup):
            cause = cause.exceptions[0]
        text = f"{self.server} {what}: {cause or type(cause).__name__}" if cause else f"{self.server} {what}"
        start = max(0, os.fstat(self._log.fileno()).st_size - _LOG_BYTES)
        if log := os.pread(self._log.fileno(), _LOG_BYTES, start).decode(errors="replace").strip():
            text += "\n  Its standard error ends:\n    " + log.replace("\n", "\n    ")
        return ServerError(text)


def _schema_of(tool: types.Tool) -> dict[str, Any]:
    parameters = {"type": "object", "properties": {}} | tool.input_schema
    parameters.pop("$schema", None)
    function = {"name": tool.name, "description": tool.description or tool.name, "parameters": parameters}
    return {"type": "function", "function": function}


def _takes_text(schema: Any) -> bool:
    """Says whether an argument may be text. Some formats of calls give every argument as that."""
    if not isinstance(schema, dict):
        return True
    if choices := schema.get("anyOf") or schema.get("oneOf"):
        return any(map(_takes_text, choices))
    return "string" in schema.get("type", "" if "$ref" in schema else "string")


def _result_of(result: types.CallToolResult, name: str, with_images: bool) -> ToolResult:
    texts, others = list[str](), list[str]()
    images: ImageFiles = {}
    for part in result.content:
        if isinstance(part, types.TextContent):
            texts.append(part.text)
        elif isinstance(part, types.EmbeddedResource) and isinstance(part.resource, types.TextResourceContents):
            texts.append(part.resource.text)
        elif isinstance(part, types.ResourceLink):
            texts.append(str(part.uri))
        elif isinstance(part, types.ImageContent) and with_images and not result.is_error:
            file = ImageFile.of({"type": "base64", "data": part.data}, "its image")
            texts.append(images.setdefault(file.name, file).mark)
        else:
            others.append(part.type)
    if not texts and result.structured_content is not None:
        texts.append(success(result.structured_content).text)
    if others and not texts:
        return failure(f"{name} returned only {others[0]} content, and the model reads only text")
    text = "\n".join([*texts, *(f"[{kind} content is left out]" for kind in others)])
    return failure(text) if result.is_error else ToolResult(text, images=images)

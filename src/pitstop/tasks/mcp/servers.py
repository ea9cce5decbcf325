"""Reads `environment.mcp`: commands, URLs, and JSON files of `mcpServers`."""

import os
import re
import shlex
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import msgspec

from pitstop.config.load import with_absolute_paths
from pitstop.errors import InputError, PitstopError
from pitstop.rpc import TOKEN_VARIABLE

_URL = ("http://", "https://")
_VARIABLE = re.compile(r"\$\{(?:env:)?(\w+)(?::-([^}]*))?\}")


class ServerError(PitstopError):
    """An MCP server did not start, or was lost."""


class McpServer(msgspec.Struct, frozen=True):
    """Says how to reach a server, as an entry of `mcpServers` does. `check` adds the schemas of its tools."""

    name: str = ""
    command: str = ""
    args: list[str] = []
    env: dict[str, str | int] = {}
    cwd: str = ""
    url: str = ""
    headers: dict[str, str] = {}
    type: str = ""
    schemas: list[dict[str, Any]] = []

    def __repr__(self) -> str:  # its variables, headers and URL may hold secrets
        return f"the MCP server {self.name}"


def read_servers(entries: Sequence[str]) -> list[McpServer]:
    """Returns the servers, none of which it starts."""
    servers: list[McpServer] = []
    for entry in entries:
        if entry.startswith(_URL):
            servers.append(McpServer(urlsplit(entry).netloc.rpartition("@")[2], url=entry))
            continue
        try:
            words = shlex.split(entry)
        except ValueError as error:
            raise InputError(f"environment.mcp has the command {entry!r:.80}, which cannot be read: {error}") from None
        if not words:
            raise InputError("environment.mcp has an empty command")
        if len(words) == 1 and words[0].endswith(".json"):
            servers += _servers_in(Path(words[0]))
        elif words[0].endswith((".py", ".js")) and not os.access(words[0], os.X_OK):
            raise InputError(f'environment.mcp has {words[0]}; write a command as one text, such as "python server.py"')
        else:
            name = " ".join(Path(word).name for word in words[:3] if "=" not in word)
            servers.append(McpServer(f"`{name}`", words[0], words[1:]))
    return servers


def _servers_in(file: Path) -> Iterator[McpServer]:
    try:
        content = msgspec.json.decode(file.read_text(encoding="utf-8-sig"), type=dict)
    except OSError as error:
        raise InputError(f"cannot read {file}, which environment.mcp names: {error.strerror}") from None
    except ValueError as error:
        raise InputError(f"{file} is not a JSON object: {error}") from None
    listed = content.get("mcpServers", content.get("servers"))
    pairs = listed.items() if isinstance(listed, dict) else ()
    entries = {name: entry for name, entry in pairs if not (isinstance(entry, dict) and entry.get("disabled"))}
    if not entries:
        raise InputError(f'{file} has no servers; write {{"mcpServers": {{"NAME": {{"command": ...}}}}}}')
    for name, entry in entries.items():
        where = f"{file}: the MCP server {name}"
        try:
            server = msgspec.convert(_expanded(entry, where), McpServer)
        except msgspec.ValidationError as error:
            raise InputError(f"{where}: {error}") from None
        if server.type == "sse":
            raise InputError(f"{where} uses SSE, which MCP has deprecated; give its URL for streamable HTTP")
        if bool(server.command) == bool(server.url) or not (server.command or server.url.startswith(_URL)):
            raise InputError(f"{where} needs either a `command`, or a `url` that starts with http:// or https://")
        cwd = str(file.parent / Path(server.cwd).expanduser()) if server.cwd else ""
        command, *args = with_absolute_paths([server.command, *server.args], Path(cwd or file.parent))
        yield msgspec.structs.replace(server, name=name, command=command, args=args, cwd=cwd)


def _expanded(value: Any, where: str) -> Any:
    """Replaces each `${NAME}` and `${NAME:-default}` in the texts of a JSON value."""

    def variable(found: re.Match[str]) -> str:
        if found[1] == TOKEN_VARIABLE:
            raise InputError(f"{where} asks for {TOKEN_VARIABLE}, but no server gets the run's token")
        if (text := os.environ.get(found[1], found[2])) is None:
            raise InputError(f"{where} needs the variable {found[1]}, which is not set")
        return text

    if isinstance(value, dict):
        return {key: _expanded(each, where) for key, each in value.items()}
    if isinstance(value, list):
        return [_expanded(each, where) for each in value]
    return _VARIABLE.sub(variable, value) if isinstance(value, str) else value

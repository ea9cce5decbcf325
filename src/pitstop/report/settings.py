"""Lists a run's settings as they may be shown to others: by dotted key, and without secrets."""

import re
from collections.abc import Iterator
from typing import Any

from pitstop.config.schema import public_words

HIDDEN = "(hidden)"
_SECRET_NAME = re.compile(r"key|secret|pass|auth|cred|header|cookie|token(?!s|izer)", re.IGNORECASE)
_PLAIN_WORD = re.compile(r"[a-z][a-z0-9_]{0,15}|-?[\d.]{1,12}")
_FLAG = re.compile(r"--([\w.-]+)(?:=(.*))?", re.DOTALL)
_URL = re.compile(r"(\w+://)(?:[^/]*@)?([^?#]*).*", re.DOTALL)


def public_settings(config: dict[str, Any]) -> dict[str, Any]:
    return {key: public_value(key, value) for key, value in flat_settings(config).items()}


def flat_settings(config: dict[str, Any]) -> dict[str, Any]:
    """Returns the settings by dotted key, with their secrets."""
    return dict(_flattened(config, ""))


def public_value(key: str, value: Any) -> Any:
    if key == "environment.command" and isinstance(value, list):
        return _public_command(value)
    if key == "environment.mcp":
        return list(map(_public_server, value)) if isinstance(value, list) else _public_server(value)
    if argument := key.partition(".args.")[2] or key.partition(".verifiers_args.")[2]:
        return value if _is_plain(value) and not _SECRET_NAME.search(argument) else HIDDEN
    return _without_login(value)


def _public_command(words: list[str]) -> list[str]:
    shown = public_words(words)
    return shown if shown == words else [*shown, HIDDEN]


def _public_server(entry: Any) -> str:
    """Shows only the host of an MCP server's URL, since hosted servers take their key in its path."""
    if found := _URL.fullmatch(str(entry)):
        host, _, path = found[2].partition("/")
        return f"{found[1]}{host}/{path if path.strip('/') in ('', 'mcp') else HIDDEN}"
    return " ".join(_public_command(str(entry).split()))


def _flattened(table: dict[str, Any], prefix: str) -> Iterator[tuple[str, Any]]:
    for name, value in table.items():
        key = prefix + name
        if name == "args" and isinstance(value, list):
            value = _table_of(value)
        if isinstance(value, dict):
            yield from _flattened(value, f"{key}.")
        else:
            yield key, value


def _table_of(flags: list[Any]) -> dict[str, Any]:
    table: dict[str, list[str]] = {}
    values: list[str] = []
    for flag in map(str, flags):
        if found := _FLAG.fullmatch(flag):
            values = table.setdefault(found[1].replace("-", "_"), [])
            values += filter(None, [found[2]])
        else:
            values.append(flag)
    return {name: values[0] if len(values) == 1 else values or True for name, values in table.items()}


def _is_plain(value: Any) -> bool:
    """Any argument of an engine may hold a secret, whatever its name, so only numbers and short words are shown."""
    if isinstance(value, list):
        return all(map(_is_plain, value))
    return isinstance(value, int | float) or (isinstance(value, str) and bool(_PLAIN_WORD.fullmatch(value)))


def _without_login(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_without_login, value))
    return found[1] + found[2] if isinstance(value, str) and (found := _URL.fullmatch(value)) else value

"""Turns `engine.args` into command-line flags, for engines that bring a server of their own."""

import json
from collections.abc import Iterable, Mapping
from typing import Any

import msgspec

from pitstop.errors import InputError
from pitstop.protocols import NO_VERSION

Args = dict[str, Any] | list[str]


def flags_of(args: Args, negate: bool = False) -> list[str]:
    """A list is taken as it is. In a table, `max_total_tokens = 8` is `--max-total-tokens 8` and `true` is a switch.

    `false` is left out, or with `negate` is the switch's `--no-` form.
    """
    if isinstance(args, list):
        return args
    flags = []
    for key, value in args.items():
        name = key.lstrip("-").replace("_", "-")
        if value is False:
            flags += [f"--no-{name}"] if negate else []
            continue
        flags.append(f"--{name}")
        if value is not True:
            values = value if isinstance(value, list) else [value]
            flags += [json.dumps(item) if isinstance(item, dict) else str(item) for item in values]
    return flags


def check_flags(args: Args, ours: Mapping[str, str]) -> None:
    """`ours` maps each flag that the user may not set to what to do instead."""
    for flag in flags_of(args):
        if (name := flag.partition("=")[0].replace("_", "-")) in ours:
            raise InputError(f"engine.args cannot set {name}; {ours[name]}")


class VersionSpan(msgspec.Struct):
    version: str  # the server's own label until the first commit
    start: int
    end: int


def versions_of(spans: Iterable[VersionSpan]) -> list[int]:
    numbered = ((int(span.version) if span.version.isdecimal() else NO_VERSION, span) for span in spans)
    return [version for version, span in numbered for _ in range(span.start, span.end)]

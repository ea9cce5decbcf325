"""Translates for engines that bring their own server: `engine.args` into flags, and their replies into ours."""

import io
import json
from collections.abc import Iterable, Mapping
from typing import Any

import msgspec
import numpy as np

from pitstop.errors import InputError, WorkerError
from pitstop.trajectory import NO_VERSION, Sample, TokenSpan

Args = dict[str, Any] | list[str]


def flags_of(args: Args, negate: bool = False) -> list[str]:
    """Returns flags. A list stays as it is; in a table, `max_rows = 8` is `--max-rows 8` and `true` is a switch.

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


def check_flags(args: Args, reserved: Mapping[str, str]) -> None:
    """Refuses flags that the user may not set. `reserved` maps each of them to what to do instead."""
    for flag in flags_of(args):
        if (name := flag.partition("=")[0].replace("_", "-")) in reserved:
            raise InputError(f"engine.args cannot set {name}; {reserved[name]}")


def value_of(args: Args, name: str) -> str | None:
    """Returns the value that a flag is last given, if it is given."""
    flags, value = flags_of(args), None
    for flag, following in zip(flags, [*flags[1:], None], strict=False):
        given, equals, attached = flag.partition("=")
        if given.replace("_", "-") == name:
            value = attached if equals else following
    return value


class VersionSpan(msgspec.Struct):
    """Says which weight version sampled a range of tokens, as SGLang and vLLM report it."""

    version: str  # the server's own label until the first commit
    start: int
    end: int


def spans_of(reported: Iterable[VersionSpan], tokens: int) -> list[TokenSpan] | None:
    """Returns the spans of a sample of so many tokens, or None if those reported do not cover it exactly."""
    spans, stop = [], 0
    for span in reported:
        if span.end > span.start:
            start, stop = stop, stop + span.end - span.start
            spans.append(TokenSpan(start, stop, int(span.version) if span.version.isdecimal() else NO_VERSION))
    return spans if stop == tokens else None


def with_routing(sample: Sample, sent: bytes | None, prompt_tokens: int, server: str) -> Sample:
    """Returns a sample with the routed experts that came with it, which are in numpy's file format."""
    if not (sent and sent.startswith(np.lib.format.MAGIC_PREFIX)):
        raise InputError(
            f"{server} did not send each token's experts, which trainer.routing_replay needs; start it with this "
            "version of Pitstop, and with --enable-return-routed-experts"
        )
    rows, read = np.load(io.BytesIO(sent), allow_pickle=False), prompt_tokens + len(sample.tokens) - 1
    if not rows.any():
        raise InputError(f"{server} records no experts with this model's kernels; remove trainer.routing_replay")
    if len(rows) < read:
        raise WorkerError(f"{server} sent the experts of {len(rows)} tokens, but has read {read}")
    return sample.with_routing(rows[:read])

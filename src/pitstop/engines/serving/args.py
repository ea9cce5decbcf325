"""Defines and checks `engine.args` for the built-in and Megatron engines."""

from typing import Any

from pydantic import PositiveInt, ValidationError

from pitstop.config.load import describe
from pitstop.config.schema import Section
from pitstop.errors import InputError


class Args(Section):
    """Holds `engine.args`: limits on running sequences, on the tokens of one prefill, and on the KV cache."""

    max_running: PositiveInt = 256
    max_prefill_tokens: PositiveInt = 8192
    cache_mb: PositiveInt | None = None


def check_args(args: dict[str, Any] | list[str], engine: str) -> None:
    if not isinstance(args, dict):
        raise InputError(f"{engine} takes engine.args as a table, not a list")
    try:
        Args.model_validate(args)
    except ValidationError as error:
        known = ", ".join(Args.model_fields)
        raise InputError(f"{describe(error, 'engine.args.')} ({engine} takes {known})") from None

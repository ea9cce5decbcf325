"""What all commands share."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

import typer

from pitstop.errors import PitstopError, TerminatedError

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)

ConfigFile = Annotated[Path, typer.Argument(metavar="CONFIG", help="A TOML file.")]
Overrides = Annotated[list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", help="Such as trainer.lr=1e-5.")]


@app.callback()
def pitstop() -> None:
    """Train language models with reinforcement learning."""


@contextmanager
def reported() -> Iterator[None]:
    try:
        yield
    except KeyboardInterrupt:
        print("interrupted", file=sys.stderr)
        raise typer.Exit(130) from None
    except TerminatedError as error:
        print(error, file=sys.stderr)
        raise typer.Exit(128 + error.signal) from None
    except (PitstopError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        raise typer.Exit(1) from None

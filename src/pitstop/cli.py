"""The `pitstop` command. Heavy imports wait until a command has read its config."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from pitstop.errors import PitstopError

if TYPE_CHECKING:
    from pitstop.run.plan import Plan

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)

ConfigFile = Annotated[Path, typer.Argument(metavar="CONFIG", help="A TOML file.")]
Overrides = Annotated[list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", help="Such as trainer.lr=1e-5.")]


@app.callback()
def pitstop() -> None:
    """Train language models with reinforcement learning."""


@app.command()
def train(config: ConfigFile, overrides: Overrides = None) -> None:
    """Train a model."""
    with _reported():
        plan = _planned(config, overrides or [], to_train=True)
        from rich.console import Console

        from pitstop.run.train import train

        train(plan, Console(highlight=False))


@app.command()
def check(config: ConfigFile, overrides: Overrides = None) -> None:
    """Check the config, the data and the rewards, and print the plan. Starts nothing."""
    with _reported():
        _planned(config, overrides or [], to_train=False)


def _planned(path: Path, overrides: list[str], to_train: bool) -> "Plan":
    from pitstop.config_file import load_config
    from pitstop.report.folder import check_vacant

    config = load_config(path, overrides)
    if to_train:
        check_vacant(Path(config.out))
    from pitstop.run.plan import make_plan

    plan = make_plan(config)
    for label, text in plan.summary.items():
        print(f"{label:<9} {text}", flush=True)
    return plan


@contextmanager
def _reported() -> Iterator[None]:
    try:
        yield
    except KeyboardInterrupt:
        print("interrupted", file=sys.stderr)
        raise typer.Exit(130) from None
    except (PitstopError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        raise typer.Exit(1) from None


def main() -> None:
    app(prog_name="pitstop")

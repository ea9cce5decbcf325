"""The `pitstop` command. Heavy imports wait until a command has read its config."""

import asyncio
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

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
    with _reported(), asyncio.Runner() as runner:
        plan = _planned(config, overrides or [], runner, to_train=True)
        from rich.console import Console

        from pitstop.run.train import train

        train(plan, Console(highlight=False), runner)


@app.command()
def check(config: ConfigFile, overrides: Overrides = None) -> None:
    """Check the config, the data and the rewards, and print the plan. Starts nothing."""
    with _reported(), asyncio.Runner() as runner:
        _planned(config, overrides or [], runner, to_train=False)


@app.command()
def serve(
    model: Annotated[str, typer.Argument(metavar="MODEL", help="A Hugging Face folder or hub name.")],
    args: Annotated[list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", help="The engine's own.")] = None,
    engine: Annotated[str, typer.Option(help="Such as builtin, sglang or vllm.")] = "builtin",
    python: Annotated[str | None, typer.Option(help="The interpreter that has the engine.")] = None,
    tp: Annotated[int, typer.Option(min=1, help="Tensor-parallel ranks.")] = 1,
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 lets the OS choose.")] = 0,
    device: Literal["auto", "cpu", "cuda"] = "auto",
    dtype: Literal["auto", "float32", "bfloat16"] = "auto",
    logs: Annotated[Path | None, typer.Option(help="A folder in which to keep the engine's log.")] = None,
) -> None:
    """Serve a model whose weights `pitstop push` can replace, until Ctrl-C."""
    with _reported():
        from pitstop.config import EngineConfig
        from pitstop.config_file import engine_args, located

        python = located("engine.python", python) if python else None
        settings = EngineConfig(backend=engine or "builtin", python=python, tp=tp, args=engine_args(args or []))
        from pitstop.run.serve import serve

        serve(
            located("model", model), settings, name=model, device=device, dtype=dtype, host=host, port=port, logs=logs
        )


@app.command()
def push(
    checkpoint: Annotated[str, typer.Argument(metavar="CHECKPOINT", help="A Hugging Face folder or hub name.")],
    to: Annotated[list[str], typer.Option(metavar="URL...", help="The servers.")],
    # An option takes a fixed number of values, so the URLs after the first arrive as arguments.
    more: Annotated[list[str] | None, typer.Argument(metavar="[URL]...", hidden=True)] = None,
    transport: Annotated[str, typer.Option(help="Such as shm or nixl.")] = "auto",
    timeout: Annotated[float, typer.Option(min=1, max=1e6, help="Seconds to wait for each step.")] = 300,
) -> None:
    """Replace the weights of running servers, without failing a request."""
    with _reported():
        from pitstop.config_file import located
        from pitstop.run.push import push

        push(located("model", checkpoint), to + (more or []), transport, timeout)


def _planned(path: Path, overrides: list[str], runner: asyncio.Runner, to_train: bool) -> "Plan":
    from pitstop.config_file import load_config
    from pitstop.report.folder import check_vacant

    config = load_config(path, overrides)
    if to_train:
        check_vacant(Path(config.out))
    from pitstop.run.plan import make_plan

    plan = make_plan(config, runner.run)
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

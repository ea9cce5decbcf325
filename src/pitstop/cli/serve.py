"""`pitstop serve` and `pitstop push`."""

from pathlib import Path
from typing import Annotated, Literal

import typer

from pitstop.cli.app import app, reported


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
    with reported():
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
    with reported():
        from pitstop.config_file import located
        from pitstop.run.push import push

        push(located("model", checkpoint), to + (more or []), transport, timeout)

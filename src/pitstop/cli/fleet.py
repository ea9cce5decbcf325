"""`pitstop fleet`."""

import asyncio
from pathlib import Path
from typing import Annotated

import typer

from pitstop.cli.app import app, reported


@app.command()
def fleet(
    run: Annotated[Path, typer.Argument(metavar="RUN", help="The folder of a run that is going on this machine.")],
    join: Annotated[list[str] | None, typer.Option(metavar="URL", help="A server from `pitstop serve`.")] = None,
    leave: Annotated[list[str] | None, typer.Option(metavar="NAME", help="A replica's name or URL.")] = None,
) -> None:
    """List a running job's replicas, and let replicas join or leave it."""
    with reported():
        from pitstop.run.door import change_fleet

        for each in asyncio.run(change_fleet(run, join or [], leave or [])):
            state = f"serving {each.load} samples" if each.serving else "out of service"
            print(f"{each.name}  {each.url}  {state}, {each.restarts} restarts")

"""`pitstop report`."""

from pathlib import Path
from typing import Annotated

import typer

from pitstop.cli.app import app, reported


@app.command()
def report(
    runs: Annotated[list[Path], typer.Argument(metavar="RUN...", help="The folders of runs, finished or not.")],
    out: Annotated[Path | None, typer.Option(metavar="PAGE", help="By default, in the first run's folder.")] = None,
) -> None:
    """Write one web page about a run, or about several side by side."""
    with reported():
        from pitstop.report.page import write_page

        print(write_page(runs, out))

"""`pitstop doctor`."""

from typing import Annotated

import typer

from pitstop.cli.app import app, reported


@app.command()
def doctor(
    python: Annotated[
        list[str] | None, typer.Option(help="An interpreter that has a backend; may be repeated.")
    ] = None,
) -> None:
    """Show the devices, backends and transports that can be used here, and how to install the others."""
    with reported():
        from pitstop.config_file import located
        from pitstop.run.doctor import examine

        for title, lines in examine([located("engine.python", each) for each in python or []]).items():
            print(title)
            for name, text in lines:
                print(f"  {name:<13} {text}", flush=True)

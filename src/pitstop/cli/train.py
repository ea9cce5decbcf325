"""`pitstop train` and `pitstop check`."""

import asyncio

import pitstop
from pitstop.cli.app import ConfigFile, Overrides, app, reported
from pitstop.report.streams import forgiving_streams


@app.command()
def train(config: ConfigFile, overrides: Overrides = None) -> None:
    """Train a model, or go on with the run that is in its folder."""
    with forgiving_streams(), reported():
        pitstop.train(config, *overrides or [])


@app.command()
def check(config: ConfigFile, overrides: Overrides = None) -> None:
    """Check the config, the data, the rewards and any run to resume, and print the plan. Starts nothing."""
    with reported(), asyncio.Runner() as runner:
        from pitstop.config_file import load_config

        asked = load_config(config, overrides or [])
        from pitstop.run.train import check

        check(asked, runner.run)

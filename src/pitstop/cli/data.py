"""`pitstop data`."""

import asyncio
import functools
import signal
import sys
from pathlib import Path
from typing import Annotated

import typer

from pitstop.cli.app import Overrides, app, reported

Source = Annotated[str, typer.Argument(metavar="FILE", help="Tasks, named as in data.train, or a config.")]


@app.command()
def data(source: Source, overrides: Overrides = None) -> None:
    """Print the tasks as they are understood, in JSON Lines."""
    from pitstop.config_file import data_config, load_config
    from pitstop.tasks.dataset import read_tasks
    from pitstop.tasks.listing import listing
    from pitstop.tasks.rewards import load_rewards, parameters_of

    with reported():
        given = overrides or []
        if source.endswith(".toml"):
            run = load_config(Path(source), given)
            config = run.data
            parameters = functools.cache(lambda: asyncio.run(parameters_of(load_rewards(run))))
            tasks = read_tasks(config.train, config, parameters)
        else:
            config = data_config(source, given)
            tasks = read_tasks(config.train, config)
        signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # `| head` is no error
        sys.stdout.buffer.writelines(listing(tasks, config.system))

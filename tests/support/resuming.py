"""Tries a resume as `pitstop check` does, in this process."""

import asyncio
from pathlib import Path

from pitstop.api import train
from pitstop.config.load import load_config


def check(*overrides):
    """Checks the current folder's run.toml."""
    with asyncio.Runner() as runner:
        return train.check(load_config(Path("run.toml"), overrides), runner.run)


def edit(path, old, new):
    text = path.read_text()
    assert old in text
    path.write_text(text.replace(old, new))

"""The `pitstop` command. Each module adds its own commands, and heavy imports wait until one of them runs."""

import importlib
import pkgutil

from pitstop.cli.app import app

for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_module.name}")


def main() -> None:
    app(prog_name="pitstop")

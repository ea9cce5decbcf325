"""Imports the command line of `python3 -m verl.trainer.main_ppo`."""

from collections.abc import Sequence

from pitstop.importers.conversion import Imported, convert
from pitstop.importers.verl.command_line import read_command_line
from pitstop.importers.verl.table import VERL


def import_verl(arguments: Sequence[str]) -> Imported:
    """Returns the run that verl would make of these arguments, or raises InputError."""
    return convert(VERL, read_command_line(arguments, VERL.defaults))

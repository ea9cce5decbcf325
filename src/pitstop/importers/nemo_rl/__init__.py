"""Imports a NeMo RL recipe for GRPO, and the algorithms that NeMo RL builds on it."""

from collections.abc import Sequence
from pathlib import Path

from pitstop.importers.conversion import Imported, convert
from pitstop.importers.nemo_rl.recipe import read_recipe
from pitstop.importers.nemo_rl.table import NEMO_RL


def import_nemo_rl(file: Path, overrides: Sequence[str] = ()) -> Imported:
    """Returns the run that NeMo RL would make of a recipe, or raises InputError."""
    return convert(NEMO_RL, read_recipe(file, overrides))

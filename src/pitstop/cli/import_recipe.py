"""`pitstop import` prints another framework's recipe as a config."""

import sys
from collections.abc import Callable

from pitstop.importers.conversion import Imported, RecipeError


def print_imported(convert: Callable[[], Imported]) -> None:
    """Prints the config and nothing else to standard output, so that it can be redirected to a file."""
    try:
        imported = convert()
    except RecipeError as error:
        print(error.account.strip("\n"), end="\n\n", file=sys.stderr)
        raise
    print(imported.toml, end="")
    counts = f"{len(imported.carried)} settings were carried over, and {len(imported.irrelevant)} are irrelevant here"
    print(f"{counts}; the config's comments list them.", file=sys.stderr)
    for feature in imported.left_out:
        print(f"left out: {feature.reason}, which changes speed and memory but not the result", file=sys.stderr)
    for difference in imported.differences:
        print(f"note: {difference}", file=sys.stderr)

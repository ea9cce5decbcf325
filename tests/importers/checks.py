import pytest

from pitstop.config.load import load_config
from pitstop.importers.conversion import RecipeError


def values(imported, *keys):
    """Returns the config's value of each dotted key."""
    found = {}
    for key in keys:
        section, _, name = key.rpartition(".")
        found[key] = getattr(getattr(imported.config, section) if section else imported.config, name)
    return found


def assert_has(imported, expected):
    assert values(imported, *expected) == expected


def assert_accounts_for(imported, keys, folder):
    """Checks that each key has exactly one fate, which the printed config tells, and that this config loads."""
    left_out = [key for feature in imported.left_out for key in feature.keys]
    assert sorted([*imported.carried, *imported.irrelevant, *left_out]) == sorted(set(keys))
    comments = " ".join(line for line in imported.toml.splitlines() if line.startswith("#")).replace(",", " ").split()
    assert set(keys) <= set(comments)
    (folder / "run.toml").write_text(imported.toml)
    assert load_config(folder / "run.toml") == imported.config


def refusal(importer, *arguments):
    with pytest.raises(RecipeError) as caught:
        importer(*arguments)
    return caught.value

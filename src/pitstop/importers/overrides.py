"""Applies a Hydra command line to a config, and resolves its interpolations. Both frameworks take such a line."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import yaml
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override
from hydra.errors import HydraException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from pitstop.errors import InputError
from pitstop.importers.rules import Problem, Recipe, Values, flattened, nested


@contextmanager
def reading(what: str) -> Iterator[None]:
    """Turns the errors of Hydra, OmegaConf and YAML into one that names what was being read."""
    try:
        yield
    except (HydraException, OmegaConfBaseException, yaml.YAMLError, ValueError, OSError, RecursionError) as error:
        lines = [line.strip() for line in str(error).splitlines() if "hydra.cc" not in line]
        raise InputError(f"cannot read {what}: {' '.join(lines)[:300]}") from None


def read_yaml(path: Path) -> DictConfig:
    with reading(str(path)):
        config = OmegaConf.load(path)
    if not isinstance(config, DictConfig):
        raise InputError(f"{path} is a list, and not a table of settings")
    return config


def parsed(arguments: Sequence[str]) -> list[Override]:
    parser, overrides = OverridesParser.create(), []
    for text in arguments:
        with reading(f"{text!r:.120} as key=value, in which Hydra wants quotes around ~, = and other special text"):
            override = parser.parse_override(text)
        if override.is_sweep_override():
            raise InputError(f"{text!r:.120} is a sweep; give one value, or write a list in [brackets]")
        overrides.append(override)
    return overrides


def overridden(config: DictConfig, overrides: Sequence[Override], defaults: Values) -> Recipe:
    """Returns a config's settings after the overrides, in order. An interpolation may name one of the `defaults`.

    Any key may be set with or without a `+`, since the table judges them all. A value of `???` counts as not given.
    """
    for override in overrides:
        with reading(f"{override.input_line!r:.120}"):
            if override.is_delete():
                _remove(config, override.key_or_group)
            else:
                OmegaConf.update(config, override.key_or_group, override.value(), merge=True)
    recipe = _resolved(config, defaults)
    removed = [each.key_or_group for each in overrides if each.is_delete() and each.key_or_group not in recipe.given]
    recipe.spent |= dict.fromkeys(removed, "these were removed with ~, so the defaults hold")
    return recipe


def _remove(config: DictConfig, key: str) -> None:
    parent, _, name = key.rpartition(".")
    table = OmegaConf.select(config, parent, throw_on_missing=False) if parent else config
    if isinstance(table, DictConfig) and name in list(table):
        del table[name]
        if parent and not table:  # an empty section would read as a setting
            _remove(config, parent)


def _resolved(config: DictConfig, defaults: Values) -> Recipe:
    written, recipe = OmegaConf.to_container(config), Recipe()
    assert isinstance(written, dict)
    with reading("the settings"):
        whole = OmegaConf.merge(nested(defaults), written) if defaults else config
    for key, value in flattened(written):
        if "${" in str(value):
            try:
                value = OmegaConf.select(whole, key)
                value = OmegaConf.to_container(value, resolve=True) if OmegaConf.is_config(value) else value
            except OmegaConfBaseException as error:
                reason = f"a value that cannot be resolved ({str(error).splitlines()[0]})"
                recipe.problems.append(Problem((key,), reason))
                continue
        if value != "???":
            recipe.given.update(flattened({key: value}))
    return recipe

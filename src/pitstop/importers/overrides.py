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
from pitstop.importers.rules import Problem, Values, flattened, nested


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
        with reading(f"{text!r:.120} as key=value"):
            override = parser.parse_override(text)
        if override.is_sweep_override():
            raise InputError(f"{text!r:.120} is a sweep; give one value, or write a list in [brackets]")
        overrides.append(override)
    return overrides


def apply(config: DictConfig, overrides: Sequence[Override]) -> None:
    """Applies the overrides in order. Any key may be set with or without a `+`, since the table judges them all."""
    for override in overrides:
        key = override.key_or_group
        with reading(f"{override.input_line!r:.120}"):
            if override.is_delete():
                parent, _, name = key.rpartition(".")
                table = OmegaConf.select(config, parent, throw_on_missing=False) if parent else config
                if isinstance(table, DictConfig) and name in list(table):
                    del table[name]
            else:
                OmegaConf.update(config, key, override.value(), merge=True)


def resolved(config: DictConfig, defaults: Values) -> tuple[Values, list[Problem]]:
    """Returns the settings by dotted key, and a problem for each that cannot be resolved.

    An interpolation may name one of the `defaults`. A value of `???` counts as not given.
    """
    written = OmegaConf.to_container(config)
    assert isinstance(written, dict)
    values, problems = {}, []
    with reading("the settings"):
        whole = OmegaConf.merge(nested(defaults), written) if defaults else config
    for key, value in flattened(written):
        if "${" in str(value):
            try:
                value = OmegaConf.select(whole, key)
                value = OmegaConf.to_container(value, resolve=True) if OmegaConf.is_config(value) else value
            except OmegaConfBaseException as error:
                problems.append(Problem((key,), f"a value that cannot be resolved ({str(error).splitlines()[0]})"))
                continue
        if value != "???":
            values.update(flattened({key: value}))
    return values, problems

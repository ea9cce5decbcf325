"""Reads a NeMo RL recipe: the files that it inherits from, its overrides and its interpolations."""

import operator
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from omegaconf import DictConfig, OmegaConf

from pitstop.errors import InputError
from pitstop.importers.overrides import overridden, parsed, read_yaml, reading
from pitstop.importers.rules import Recipe

_RESOLVERS: dict[str, Any] = {"add": operator.add, "mul": operator.mul, "div": operator.truediv}
_RESOLVERS["max"] = lambda *values: max(values)  # OmegaConf warns of a function that has no signature


def read_recipe(file: Path, overrides: Sequence[str]) -> Recipe:
    """Returns all the settings of a recipe, with those that it inherits."""
    for name, function in _RESOLVERS.items():
        OmegaConf.register_resolver(name, function, replace=True)
    recipe = overridden(_inherited(file, []), parsed(overrides), {})
    recipe.given = {key: _located(key, value, file) for key, value in recipe.given.items()}
    return recipe


def _inherited(file: Path, children: Sequence[Path]) -> DictConfig:
    """Returns a file's settings over those of its `defaults`, of which a later one wins."""
    if file.resolve() in children:
        raise InputError(f"{file} inherits from itself")
    own = read_yaml(file)
    with reading(str(file)):
        parents = own.pop("defaults", None)
        if parents is None:
            return own
        config = OmegaConf.create({})
        for parent in parents if OmegaConf.is_list(parents) else [parents]:
            config = _merged(config, _inherited(file.parent / str(parent), [*children, file.resolve()]))
        return _merged(config, own)


def _merged(base: DictConfig, over: DictConfig) -> DictConfig:
    """Merges two configs. A top-level section with `_override_: true` replaces the one that it would inherit."""
    written = OmegaConf.to_container(over)
    assert isinstance(written, dict)
    for name, section in written.items():
        if isinstance(section, dict) and section.pop("_override_", False) and name in list(base):
            del base[name]
    merged = OmegaConf.merge(base, written)
    assert isinstance(merged, DictConfig)
    return merged


def _located(key: str, value: Any, recipe: Path) -> Any:
    """Finds a prompt's file. NeMo RL runs in the root of its checkout, so that may be any folder above the recipe."""
    if isinstance(value, list):
        return [_located(key, item, recipe) for item in value]
    if isinstance(value, dict):
        return {name: _located(str(name), inner, recipe) for name, inner in value.items()}
    if not (key.endswith("prompt_file") and isinstance(value, str)):
        return value
    places = (folder / value for folder in (Path.cwd(), *recipe.resolve().parents))
    return next((str(place) for place in places if place.is_file()), value)

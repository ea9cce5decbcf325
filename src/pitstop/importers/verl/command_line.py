"""Reads verl's command line: Hydra's flags, a config file of the user's, config groups and overrides."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from omegaconf import DictConfig, OmegaConf

from pitstop.errors import InputError
from pitstop.importers.overrides import overridden, parsed, read_yaml, reading
from pitstop.importers.rules import Problem, Recipe, Values

_VERLS_OWN = {"ppo_trainer": {}, "ppo_megatron_trainer": {"model_engine": "megatron"}}


def read_command_line(arguments: Sequence[str], defaults: Values) -> Recipe:
    """Returns the settings that the line gives, and what is wrong with it."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False)
    parser.add_argument("--config-name", "-cn", default="ppo_trainer")
    parser.add_argument("--config-path", "-cp", "--config-dir", "-cd", action="append", default=[], dest="folders")
    try:
        flags, rest = parser.parse_known_args([text for text in arguments if text])
    except argparse.ArgumentError as error:
        raise InputError(str(error)) from None
    if flag := next((text for text in rest if text.startswith("-")), None):
        raise InputError(f"{flag} is not a setting; of Hydra's flags, only those that name a config are taken")

    problems: list[Problem] = []
    config = _composed(flags.config_name, [Path(folder) for folder in flags.folders], problems)
    overrides = parsed(rest)
    for group in (override for override in overrides if override.package):
        problems.append(Problem((group.input_line or "",), "a config group other than model_engine"))
    recipe = overridden(config, [override for override in overrides if not override.package], defaults)
    recipe.problems += problems
    naming = [text for text in arguments if text and text not in rest]
    recipe.spent |= dict.fromkeys(naming, "these only name the config that the settings start from")
    return recipe


def _composed(name: str, folders: Sequence[Path], problems: list[Problem], chain: Sequence[Path] = ()) -> DictConfig:
    """Returns what a config sets beyond verl's defaults, with those in its `defaults` list merged in."""
    stem = name.removeprefix("/").removesuffix(".yaml")
    own = [folder / f"{stem}.yaml" for folder in folders if folder.resolve().parts[-2:] != ("trainer", "config")]
    file = next((each for each in own if each.is_file() and each not in chain), None)
    if file is None:
        if stem not in _VERLS_OWN:
            reason = f"a config that is neither {' nor '.join(_VERLS_OWN)}, nor a file in --config-path"
            problems.append(Problem((f"{chain[-1]}: {name}" if chain else f"--config-name={name}",), reason))
        return OmegaConf.create(_VERLS_OWN.get(stem, {}))

    config = read_yaml(file)
    layers = []
    with reading(str(file)):
        entries = list(config.pop("defaults", None) or [])
        for entry in entries if "_self_" in entries else [*entries, "_self_"]:
            if entry == "_self_":
                layers.append(config)
            elif isinstance(entry, str):
                layers.append(_composed(entry, folders, problems, [*chain, file]))
            elif [str(group).split()[-1].lstrip("/") for group in entry] == ["model_engine"]:
                layers.append(OmegaConf.create({"model_engine": next(iter(entry.values()))}))
            else:
                problems.append(Problem((f"{file}: {entry}",), "a config group other than model_engine"))
        merged = OmegaConf.merge(*layers)
    assert isinstance(merged, DictConfig)
    return merged

"""Applies a framework's table to a recipe, and writes the config with the account of every setting."""

import difflib
import json
import re
import textwrap
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import tomli_w

from pitstop.algorithms.registry import check_algorithm
from pitstop.config.load import KEYS, config_from_dict
from pitstop.config.schema import Config
from pitstop.errors import InputError
from pitstop.importers.rules import (
    Carry,
    Framework,
    Ignore,
    Problem,
    Recipe,
    RecipeSettings,
    Refuse,
    Values,
    matches,
    nested,
)

_UNUSED = "the recipe's other settings leave these without effect"
_OFF = "these are for features that the recipe leaves off"
_LEFT_OUT = "\nLeft out, which changes speed and memory but not the result:"
_WIDTH = 118
_SECRET = re.compile(r"\.env_vars\.|\.reward_kwargs\.|api_?key|secret|passw|[._]token$|url$", re.IGNORECASE)


@dataclass(frozen=True)
class Imported:
    """Holds a recipe as a config, and what became of each setting that it gave."""

    config: Config
    toml: str  # with the account, as comments
    carried: dict[str, list[str]]  # Pitstop's keys, for each of theirs
    irrelevant: dict[str, str]  # why, for each key
    left_out: list[Problem]  # features that Pitstop lacks, and that would change only speed and memory
    differences: list[str]


class RecipeError(InputError):
    """A recipe has settings that would change the result, and that Pitstop cannot follow."""

    def __init__(self, message: str, problems: Sequence[Problem], account: str) -> None:
        super().__init__(message, problems, account)
        self.problems, self.account = problems, account  # the account is of its other settings

    def __str__(self) -> str:
        return self.args[0]


def convert(framework: Framework, recipe: Recipe) -> Imported:
    """Returns the recipe as a config, or raises RecipeError with every reason why it cannot be one."""
    given = recipe.given
    settings = RecipeSettings(dict(given), framework.defaults, problems=list(recipe.problems))
    _refuse_wrong_types(settings)
    values, targets = _carried(framework, settings)
    irrelevant, left_out = _judged(framework, settings, [key for key in settings.given if key not in targets])
    irrelevant |= recipe.spent
    config = _checked(values, settings, targets)
    refused = {key for problem in settings.problems for key in problem.keys}
    carried = {key: targets[key] for key in given if key in targets and key not in refused}
    defaults = {key: ours for key, ours in targets.items() if key not in given and settings.peek(key) is not None}
    differences = list(dict.fromkeys(settings.differences))
    if config is None or settings.problems:
        account = "\n".join(
            [*_listed(given, left_out, _LEFT_OUT), *_account(framework, settings, carried, {}, irrelevant, [])]
        )
        heading = f"this {framework.name} recipe has settings that Pitstop cannot follow, so no config was written"
        raise RecipeError("\n".join(_listed(given, settings.problems, heading)), settings.problems, account)
    account = "\n".join(
        [
            *_listed(given, left_out, _LEFT_OUT),
            *_account(framework, settings, carried, defaults, irrelevant, differences),
        ]
    )
    comments = "\n".join(f"# {line}".rstrip() for line in account.split("\n"))
    tables = nested({key: values[key] for key in sorted(values, key=list(KEYS).index)})
    toml = f"# Imported from {framework.name}.\n{tomli_w.dumps(tables)}{comments.removeprefix('#')}\n"
    return Imported(config, toml, carried, irrelevant, left_out, differences)


def _refuse_wrong_types(settings: RecipeSettings) -> None:
    """Refuses text where the default is a number or a switch, and lets the default stand in for it."""
    for key, default in settings.defaults.items():
        if isinstance(default, int | float) and not isinstance(settings.peek(key), int | float | None):
            settings.refuse(key, f"this should be {'true or false' if isinstance(default, bool) else 'a number'}")
            del settings.given[key]


def _carried(framework: Framework, settings: RecipeSettings) -> tuple[Values, dict[str, list[str]]]:
    """Returns Pitstop's settings, and for each setting that was read, the keys that came of it."""
    values: Values = {}
    targets: dict[str, list[str]] = {}
    for rule in framework.rules:
        if not isinstance(rule, Carry):
            continue
        settings.read.clear()
        try:
            made = rule.convert(settings) if rule.convert else {rule.ours: settings[rule.keys[0]]}
        except (TypeError, ValueError, LookupError, AttributeError, ArithmeticError) as error:
            suspects = [key for key in dict.fromkeys(settings.read) if key in settings.given]
            settings.refuse(suspects, f"one of these has a value that makes no sense here ({error})")
            continue
        if not rule.convert and made[rule.ours] is None and rule.defaults[rule.keys[0]] is not None:
            settings.refuse(rule.keys, "this should not be null")
        made = {key: value for key, value in made.items() if value is not None}
        values |= made
        for key in settings.read:
            if made and (key not in targets or matches(key, rule.keys)):
                targets[key] = list(made)
    return values, targets


def _judged(
    framework: Framework, settings: RecipeSettings, keys: Sequence[str]
) -> tuple[dict[str, str], list[Problem]]:
    """Returns why each of the keys is irrelevant, and the features that are left out. It refuses the other keys."""
    rules = [rule for rule in framework.rules if not isinstance(rule, Ignore) or not rule.when or rule.when(settings)]
    refused = {key for problem in settings.problems for key in problem.keys}
    turned_on: dict[int, list[str]] = defaultdict(list)
    options: dict[int, list[str]] = defaultdict(list)
    irrelevant: dict[str, str] = {}
    left_out: list[Problem] = []
    for key in (key for key in keys if key not in refused):
        for place, rule in enumerate(rules):
            if isinstance(rule, Refuse) and matches(key, [*rule.keys, *rule.options]):
                is_on = matches(key, rule.keys) and not rule.is_off(settings.given[key])
                (turned_on if is_on else options)[place].append(key)
                break
            if matches(key, rule.keys):
                irrelevant[key] = rule.reason if isinstance(rule, Ignore) else _UNUSED
                break
        else:
            settings.refuse(key, _unknown(framework, key))
    for place, rule in enumerate(rules):
        if isinstance(rule, Refuse) and turned_on[place]:
            reason = f"{rule.feature}; {rule.remedy}" if rule.remedy else rule.feature
            problem = Problem((*turned_on[place], *options[place]), reason)
            (settings.problems if rule.changes_result else left_out).append(problem)
        else:
            irrelevant |= dict.fromkeys(options[place], _OFF)
    return irrelevant, left_out


def _unknown(framework: Framework, key: str) -> str:
    known = [each for rule in framework.rules for each in rule.keys if "*" not in each]
    name = key.rpartition(".")[2]
    nearest = [
        each
        for each in difflib.get_close_matches(key, known, cutoff=0.85)
        if difflib.SequenceMatcher(None, name, each.rpartition(".")[2]).ratio() > 0.8
    ]
    remedy = f"did you mean {nearest[0]}?" if nearest else "remove it if it does not"
    return f"a setting that the importer does not know, and that may change the result; {remedy}"


def _checked(values: Values, settings: RecipeSettings, targets: dict[str, list[str]]) -> Config | None:
    """Returns the config if Pitstop takes it. Otherwise it blames the settings from which the wrong keys came."""
    had_problems = bool(settings.problems)
    try:
        config = config_from_dict(values)
        tomli_w.dumps(values)  # TOML has no null, which a table of arguments may hold
        if not had_problems:  # or else a stand-in may be what is wrong
            check_algorithm(config)
    except (InputError, TypeError) as error:
        for line in str(error).splitlines():
            named = {key for key in values if key in line}
            sources = [key for key, ours in targets.items() if named.intersection(ours)]
            blamed = [key for key in sources if key in settings.given] or sources
            if not (had_problems and line.endswith("is required")):
                settings.refuse(blamed, f"in Pitstop's terms, {line}")
        return None
    return config


def _listed(given: Values, problems: Sequence[Problem], heading: str) -> Iterator[str]:
    if problems:
        yield heading
    for problem in dict.fromkeys(problems):
        yield f"  unsupported: {problem.reason}"
        named = [_shown(key, given[key]) if key in given else _printable(key) for key in problem.keys]
        yield from [f"    {each}" for each in named] if len(named) < 5 else _wrapped(problem.keys)


def _account(
    framework: Framework,
    settings: RecipeSettings,
    carried: dict[str, list[str]],
    defaults: dict[str, list[str]],
    irrelevant: dict[str, str],
    differences: Sequence[str],
) -> Iterator[str]:
    if differences:
        yield f"\nDifferent from {framework.name}:"
        for difference in differences:
            yield from textwrap.wrap(difference, _WIDTH, initial_indent="  - ", subsequent_indent="    ")
    for heading, targets in (("Carried over", carried), (f"Not given, so at {framework.name}'s default", defaults)):
        if targets:
            yield f"\n{heading}:"
        for ours, keys in _grouped({key: ", ".join(ours) for key, ours in targets.items()}).items():
            yield from textwrap.wrap(f"to {ours}:", _WIDTH, initial_indent="  ", subsequent_indent="  ")
            yield from (f"    {_shown(key, settings.peek(key))}" for key in keys)
    if irrelevant:
        yield "\nIrrelevant here:"
    for reason, keys in _grouped(irrelevant).items():
        yield f"  {reason}:"
        yield from _wrapped(keys)


def _grouped(values: dict[str, str]) -> dict[str, list[str]]:
    groups = defaultdict(list)
    for key, value in values.items():
        groups[value].append(key)
    return groups


def _shown(key: str, value: Any) -> str:
    """Returns a setting on one line. A value that may be a secret is left out, since errors end up in logs."""
    is_secret = _SECRET.search(key) and (".env_vars." in key or not isinstance(value, int | float | None))
    text = "..." if is_secret else json.dumps(value, default=str)
    return f"{_printable(key)} = {text if len(text) <= 80 else text[:77] + '...'}"


def _wrapped(keys: Sequence[str]) -> list[str]:
    text, indent = ", ".join(map(_printable, keys)), " " * 4
    return textwrap.wrap(
        text, _WIDTH, initial_indent=indent, subsequent_indent=indent, break_long_words=False, break_on_hyphens=False
    )


def _printable(key: str) -> str:
    return key if key.isprintable() else ascii(key)

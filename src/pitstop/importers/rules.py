"""Defines the rows of a framework's table, and the settings that they read."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import Any

Values = dict[str, Any]  # by dotted key
OFF: tuple[Any, ...] = (None, False, 0, "", [], {})


@dataclass(frozen=True)
class Problem:
    """Says why a recipe cannot be imported."""

    keys: tuple[str, ...]
    reason: str


@dataclass
class Recipe:
    """Holds what was read from a command line or a file, before any table judges it."""

    given: Values = field(default_factory=dict)
    problems: list[Problem] = field(default_factory=list)
    spent: dict[str, str] = field(default_factory=dict)  # arguments that leave no setting behind, and why


@dataclass
class RecipeSettings:
    """Holds a recipe's settings over its framework's defaults, and records what a conversion does with them."""

    given: Values
    defaults: Values
    read: list[str] = field(default_factory=list)
    problems: list[Problem] = field(default_factory=list)
    differences: list[str] = field(default_factory=list)

    def __getitem__(self, key: str) -> Any:
        self.read.append(key)
        return self.peek(key)

    def peek(self, key: str) -> Any:
        """Returns a value without counting it as carried over."""
        return self.given[key] if key in self.given else self.defaults[key]

    def under(self, prefix: str, but: Sequence[str] = ()) -> Values:
        """Returns the settings that were given below a key, as nested tables, without those that start as in `but`."""
        left_out = tuple(f"{prefix}.{start}" for start in but)
        keys = [key for key in self.given if key.startswith(f"{prefix}.") and not key.startswith(left_out)]
        return nested({key.removeprefix(f"{prefix}."): self[key] for key in keys})

    def choice(self, key: str, ours: Mapping[Any, Any]) -> Any:
        """Returns Pitstop's word for a value. Another value is refused, and the conversion goes on with the first."""
        if self[key] not in list(ours):
            self.refuse(key, f"a value other than {', '.join(str(each) for each in ours if each is not None)}")
            return next(iter(ours.values()))
        return ours[self[key]]

    def refuse(self, keys: str | Sequence[str], reason: str) -> None:
        self.problems.append(Problem((keys,) if isinstance(keys, str) else tuple(keys), reason))

    def differs(self, how: str) -> None:
        """Tells the user of a way in which the imported run will not be the original."""
        self.differences.append(how)


@dataclass(frozen=True)
class Carry:
    """Converts some settings. Without `convert`, the one setting keeps its value."""

    defaults: Values  # the framework's own. A key that ends in `.*` stands for all those below it.
    ours: str  # Pitstop's keys, for the manual
    convert: Callable[[RecipeSettings], Values] | None = None

    @property
    def keys(self) -> Sequence[str]:
        return list(self.defaults)


@dataclass(frozen=True)
class Ignore:
    """Names settings that cannot change what is learned: ever, or `when` something holds of the recipe."""

    keys: Sequence[str]
    reason: str
    when: Callable[[RecipeSettings], Any] | None = None


@dataclass(frozen=True)
class Refuse:
    """Names the settings that turn on a feature which Pitstop lacks, unless they have a value that is `off`."""

    keys: Sequence[str]
    feature: str
    off: Sequence[Any] = OFF
    options: Sequence[str] = ()  # settings that matter only while the feature is on
    remedy: str = ""
    changes_result: bool = True  # if it changes only speed and memory, the recipe is imported without it

    def is_off(self, value: Any) -> bool:
        """Tells a switch from a number, since an advantage of 0 is not off and `true` is not a size of 1."""
        return any(value == each and isinstance(value, bool) == isinstance(each, bool) for each in self.off)


Rule = Carry | Ignore | Refuse


@dataclass(frozen=True)
class Framework:
    """Names a framework, and holds its table. Of the rules that match a setting, the first decides."""

    name: str
    rules: Sequence[Rule]

    @property
    def defaults(self) -> Values:
        carried = (rule.defaults for rule in self.rules if isinstance(rule, Carry))
        return {key: value for each in carried for key, value in each.items() if "*" not in key}


def within(prefixes: str, names: str) -> list[str]:
    """Returns each of the names below each of the prefixes. Both are separated by spaces."""
    return [f"{prefix}.{name}" for prefix in prefixes.split() for name in names.split()]


def of(prefix: str, **defaults: Any) -> Values:
    """Returns the defaults of several settings that have one prefix."""
    return {f"{prefix}.{name}": value for name, value in defaults.items()}


def same(*words: Any) -> dict[Any, Any]:
    """Returns the choices for a setting whose values Pitstop spells as the framework does."""
    return {word: word for word in words}


def matches(key: str, patterns: Sequence[str]) -> bool:
    """Says whether a key fits a pattern. `a.*` also fits `a` itself, which may be null or an empty table."""
    return any(fnmatchcase(key, pattern) or pattern == f"{key}.*" for pattern in patterns)


def flattened(tables: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in tables.items():
        if isinstance(value, dict) and value:
            yield from flattened(value, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", value


def nested(values: Values) -> Values:
    tables: Values = {}
    for key, value in values.items():
        *path, name = key.split(".")
        table = tables
        for part in path:
            table = table.setdefault(part, {})
        table[name] = value
    return tables

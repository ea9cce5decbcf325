"""Reads a config from a TOML file or a dict, and `key=value` overrides."""

import difflib
import functools
import os
import re
import shlex
import tomllib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError

from pitstop.config.schema import GYM_PREFIX, HUB_PREFIX, TASKSET_RANGE, Config, DataConfig, Section, names_a_model
from pitstop.errors import InputError
from pitstop.escapes import eaten_command

MAX_BYTES = 1 << 20
NO_MODEL = "unused"  # of `pitstop data`, unless it is given one
_FUNCTIONS = (
    "reward.functions",
    "environment.function",
    "environment.agent",
    "environment.tools",
    "algorithm.advantage",
    "algorithm.loss",
)
_SOURCES = ("data.train", "data.eval")
_NAMED_SET = "data.eval."  # and then its name
_MODELS = ("model", "tokenizer", "teacher.model")
_STOPS = ("rollout.stop", "rollout.stop_tokens")


def _keys(section: type[Section], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, field in section.model_fields.items():
        if isinstance(field.annotation, type) and issubclass(field.annotation, Section):
            yield from _keys(field.annotation, f"{name}.")
        else:
            yield prefix + name, field.annotation


KEYS = dict(_keys(Config))
_TABLES = [key for key in KEYS if key.endswith(("args", ".env"))]  # the user chooses their keys
_VARIABLES = re.compile(r"\w+\.env\b")  # whose values may be secrets
_SECTIONS = {key.partition(".")[0] for key in KEYS if "." in key}


def load_config(path: Path, overrides: Sequence[str] = ()) -> Config:
    """Reads a TOML file. Its paths are relative to the file, and those in overrides to the current folder."""
    return _config(_read(path), path.parent, path.stem, overrides)


def config_from_dict(settings: Mapping[str, Any], overrides: Sequence[str] = ()) -> Config:
    """Reads a dict that is laid out as the file is, or has dotted keys. Paths are relative to the current folder."""
    return _config(_plain(settings), Path.cwd(), "run", overrides)


def data_config(source: str, arguments: Sequence[str]) -> Config:
    """Reads the arguments of `pitstop data`, where `data.` may be left out and a shell may have expanded a glob."""
    files = [text for text in arguments if "=" not in text or os.path.exists(text)]  # noqa: PTH110
    given = [text for text in arguments if text not in files]
    overrides = [f"data.{text}" if re.split("[.=]", text)[0] in DataConfig.model_fields else text for text in given]
    settings = {"model": NO_MODEL, "data.train": [source, *files]}
    return config_from_dict(settings, overrides)


def _config(settings: dict[str, Any], base: Path, run_name: str, overrides: Sequence[str]) -> Config:
    values: dict[str, Any] = {}
    for key, value in _flattened(settings):
        _set(values, key, _anchored(key, value, base))
    for override in overrides:
        key, equals, text = (part.strip() for part in override.partition("="))
        if not equals:
            raise InputError(f"{override!r} is not an override; write key=value, as in trainer.lr=1e-5")
        _set(values, key, _anchored(key, _parsed(key, text), Path.cwd()))
    values.setdefault("out", str(Path.cwd() / "runs" / run_name))

    if asked := next((f"{key} = {value!r}" for key, value in values.items() if _is_in_process(key, value)), None):
        raise InputError(
            f"{asked}: Pitstop has no in-process rollout mode; engines are always HTTP servers. "
            "Set cluster.colocate = true to share GPUs with the trainer."
        )
    if unknown := [key for key in values if key not in KEYS]:
        raise InputError("\n".join(map(_unknown, unknown)))
    prompts = [(key, values.get(key)) for key in ("data.system", "data.prompt_template", "judge.rubric")]
    if isinstance(stops := values.get("rollout.stop"), list):
        prompts += [("rollout.stop", stop) for stop in stops]
    for key, prompt in prompts:
        if isinstance(prompt, str) and (command := eaten_command(prompt)):
            raise InputError(
                f"{key} = {prompt!r:.80} has a control character where {command} was meant; write \\{command}, or put "
                "LaTeX in 'single quotes'"
            )
    tables: dict[str, Any] = {section: {} for section in _SECTIONS}
    for key, value in values.items():
        section, _, name = key.rpartition(".")
        (tables[section] if section else tables)[name] = value
    try:
        return Config.model_validate(tables)
    except ValidationError as error:
        raise InputError(describe(error)) from None


def _set(values: dict[str, Any], key: str, value: Any) -> None:
    """Sets a key. One inside a table such as `engine.args` is added to what the table has."""
    table = next((name for name in _TABLES if key.startswith(f"{name}.")), None)
    if key.startswith(_NAMED_SET):  # it displaces tasks that have no name, and with an empty value it is removed
        sets = values["data.eval"] if isinstance(values.get("data.eval"), dict) else {}
        sets = sets | {key.removeprefix(_NAMED_SET): value}
        values["data.eval"] = {name: source for name, source in sets.items() if source != ""}
    elif table is None:
        values[key] = value
    elif isinstance(entries := values.get(table, {}), dict):
        name = key.removeprefix(f"{table}.")
        if table == "reward.args" and "." in name:  # it has a table for each function
            name, argument = name.split(".", 1)
            earlier = entries.get(name)
            value = (earlier if isinstance(earlier, dict) else {}) | {argument: value}
        values[table] = entries | {name: value}
    else:
        raise InputError(f"cannot set {key}, because {table} is not a table")


def engine_args(pairs: Sequence[str]) -> dict[str, Any]:
    """Returns the table `engine.args` from `key=value` pairs on a command line."""
    if odd := [pair for pair in pairs if not all(pair.partition("=")[:2])]:
        raise InputError(f"{odd[0]!r} is not an engine argument; write key=value, as in max_model_len=4096")
    return {key: _parsed(f"engine.args.{key}", text) for key, _, text in (pair.partition("=") for pair in pairs)}


def absolute_if_path(key: str, value: str) -> str:
    """Returns a command line's value for `key`, made absolute if it is a path."""
    return _anchored(key, value, Path.cwd())


def with_absolute_paths(word: Any, base: Path) -> Any:
    """Makes a command's words absolute where they are paths of something in `base`, since it runs in another folder."""
    if isinstance(word, dict):
        return {name: inner if name == "id" else with_absolute_paths(inner, base) for name, inner in word.items()}
    if isinstance(word, list):
        return [with_absolute_paths(inner, base) for inner in word]
    if not (isinstance(word, str) and word):
        return word
    path = re.sub(r"^--[\w-]+=(?=.)", "", word)
    # A folder's bare name may be a subcommand, as in `npm test`.
    exists = os.path.exists if "/" in path or path in (".", "..") else os.path.isfile
    return word.removesuffix(path) + _absolute(path, base) if exists(_absolute(path, base)) else word


def _absolute(path: str, base: Path) -> str:  # not resolve(): an environment's python is a link, and must stay one
    return os.path.abspath(base / os.path.expanduser(path))  # noqa: PTH100, PTH111


def describe(error: ValidationError, prefix: str = "") -> str:
    """Turns pydantic's errors into a line for each key."""
    lines: dict[str, str] = {}
    for problem in error.errors():
        key = prefix + ".".join(map(str, problem["loc"][:2]))
        if problem["type"] == "missing":
            lines[key] = f"{key} is required"
        elif problem["type"] == "extra_forbidden":
            lines[key] = f"unknown key {key}"
        elif _VARIABLES.match(key):
            name = ".".join(map(str, problem["loc"][:3]))
            wanted = "a table, as in { NCCL_DEBUG = 'INFO' }" if name == key else "text or an integer; put it in quotes"
            lines[key] = f"{name} should be {wanted}"
        elif key == "data.eval":
            lines[key] = "data.eval should be text, a list of text, or a table of those, as in { aime = 'aime.jsonl' }"
        else:
            lines[key] = f"{key} = {problem['input']!r:.80}: {problem['msg'].removeprefix('Input ')}"
    return "\n".join(lines.values())


def _read(path: Path) -> dict[str, Any]:
    try:
        if path.stat().st_size > MAX_BYTES:
            raise InputError(f"{path} is larger than {MAX_BYTES >> 20} MiB, so it is not a config")
        return tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise InputError(f"cannot read the config {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text; save it as UTF-8") from None
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid TOML: {error}") from None


def _plain(value: Any) -> Any:
    """Converts mappings, tuples and paths to the types that TOML gives."""
    if isinstance(value, Mapping):
        return {str(key): _plain(inner) for key, inner in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _flattened(tables: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    for name, value in tables.items():
        if isinstance(value, dict) and name not in KEYS and (value or name in _SECTIONS):
            yield from ((f"{name}.{key}", inner) for key, inner in value.items())
        else:
            yield name, value


def _parsed(key: str, text: str) -> Any:
    """Parses an override's value as TOML, except that text needs no quotes and a list needs no brackets."""
    key = "data.eval" if key.startswith(_NAMED_SET) else key
    try:
        value = tomllib.loads(f"value = {text}")["value"]
    except (ValueError, RecursionError):
        value = text
    if key.startswith(("data.template_args.", "reward.args.")) and text in ("True", "False"):
        return text == "True"  # as text, both would be true
    if _VARIABLES.match(key) and key not in KEYS and not isinstance(value, str):  # 1.10 and true stay as written
        return text
    if key in _STOPS and text:  # all but a TOML list is one item, whose commas and brackets are its own
        if isinstance(value, list):
            return value
        is_id = key == "rollout.stop_tokens" and type(value) is int
        return [value if is_id or isinstance(value, str) else text]
    if key in KEYS:
        listed = text[1:].removesuffix("]") if text.startswith("[") else text  # the last item may end in a range
        items = [item for part in listed.split(",") if (item := part.strip(" '\""))]
        if key in _SOURCES and not isinstance(value, list | dict) and len(items) > 1 and not os.path.exists(text):  # noqa: PTH110
            return items
        for reading, strict in ((value, True), (text, False), (items, False)):
            with suppress(ValidationError):
                return TypeAdapter(KEYS[key]).validate_python(reading, strict=strict)
    return value


def _anchored(key: str, value: Any, base: Path) -> Any:
    """Makes the paths in a setting's value absolute, relative to `base`."""
    absolute = functools.partial(_absolute, base=base)
    if key == "environment.command" and (words := _words(value)):  # it runs in another folder
        return [absolute(words[0]) if "/" in words[0] else words[0], *with_absolute_paths(words[1:], base)]
    if key.startswith("environment.verifiers_args") or key == "environment.verifiers":
        return with_absolute_paths(value, base)
    key = "data.eval" if key.startswith(_NAMED_SET) else key
    if key == "data.eval" and isinstance(value, dict):
        return {name: _anchored(key, source, base) for name, source in value.items()}
    if key in (*_FUNCTIONS, *_SOURCES, "environment.mcp") and isinstance(value, list):
        return [_anchored(key, item, base) if isinstance(item, str) else item for item in value]
    if not (isinstance(value, str) and value):
        return value
    if key == "environment.mcp" and not value.startswith(("http://", "https://")):
        with suppress(ValueError):  # an open quote, which is refused when the servers are read
            return shlex.join(with_absolute_paths(shlex.split(value), base))
    if key in _FUNCTIONS and ".py:" in value:
        file, _, function = value.rpartition(":")
        return f"{absolute(file)}:{function}"
    is_model = key in _MODELS or (key == "reward.functions" and names_a_model(value))
    is_path = (
        key in ("out", "refit.folder")
        or (key in _SOURCES and not value.startswith((HUB_PREFIX, GYM_PREFIX)) and not TASKSET_RANGE.fullmatch(value))
        or (key.endswith((".python", "_python")) and "/" in value)
        or (is_model and (value.startswith((".", "~")) or os.path.isdir(absolute(value))))  # noqa: PTH112
    )
    return absolute(value) if is_path else value


def _words(command: Any) -> list[str]:
    """Returns the words of `environment.command`, or none if it has the wrong type."""
    if not isinstance(command, str):
        return command if isinstance(command, list) and all(isinstance(word, str) for word in command) else []
    try:
        words = shlex.split(command)
    except ValueError as error:
        raise InputError(f"environment.command cannot be split into words: {error}") from None
    if not words or re.match(r"\w+=", words[0]) or {"|", "||", "&&", ";", "<", ">", ">>", "&"} & set(words):
        raise InputError("environment.command must be one program with its arguments; put the rest in a shell script")
    return words


def _is_in_process(key: str, value: Any) -> bool:
    """Says whether a setting asks for generation inside the trainer, as other frameworks spell it."""
    names = ("sync", "spmd", "inprocess", "inproc", "colocate", "offline", "hf")
    if key in ("rollout.mode", "engine.mode", "engine.backend"):
        return str(value).lower().replace("-", "").replace("_", "") in names
    return key.rpartition(".")[2] in ("in_process", "hybrid_engine", "spmd") and key not in KEYS


def _unknown(key: str) -> str:
    if key in _SECTIONS:
        return f"{key} is a section; its keys are " + ", ".join(name for name in KEYS if name.startswith(f"{key}."))
    if key.rpartition(".")[2] in ("min_p", "repetition_penalty"):
        return f"{key}: Pitstop changes sampling only by temperature, top_p and top_k, which the trainer can follow"
    same_name = [name for name in KEYS if name.rpartition(".")[2] == key.lower().rpartition(".")[2]]
    nearest = difflib.get_close_matches(
        key.lower(), same_name or [*KEYS, *_SECTIONS], n=1, cutoff=0 if same_name else 0.8
    )
    return f"unknown key {key}" + (f"; did you mean {nearest[0]}?" if nearest else "; docs/config.md lists them all")

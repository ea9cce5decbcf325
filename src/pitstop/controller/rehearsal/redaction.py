"""Takes secrets and the user's data out of text that is meant to be sent to others."""

import builtins
import itertools
import json
import re
import traceback
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any

from pitstop.config.schema import Config
from pitstop.controller.rehearsal.steps import RehearsalError
from pitstop.errors import InputError, LogprobGapError, RewardError, WorkerError
from pitstop.launch.auth import user_token
from pitstop.refit import RefitError
from pitstop.report.settings import HIDDEN
from pitstop.rollout.failures import TooManyFailuresError
from pitstop.tasks.task import Task

_SECRET_NAME = r"(?:key|secret|passw|auth|cred|cookie|token(?!s|izer|_id))"
_SHAPES = [  # what follows the first group is hidden, whoever's secret it is
    re.compile(r"(\w+://)[^/\s]*(?=@)"),
    re.compile(r"(\w+://[^\s?]*\?)[^\s'\"]+"),
    re.compile(r"(\b(?:Bearer|Basic) )[\w.~+/=-]{6,}"),
    re.compile(
        rf"({_SECRET_NAME}(?!Error)[\w-]{{0,20}}['\"]?(?:=|: )[\['\"]*)(?!None\b|\(hidden)[^\s'\",]{{6,}}", re.I
    ),
    re.compile(r"()\b(?:hf_[A-Za-z0-9]{20,}|sk-[\w-]{16,}|gh[pousr]_\w{20,}|AKIA[A-Z0-9]{16}|[0-9a-f]{32,})\b"),
    re.compile(r"([\[(]\s*)\d+(?:,\s*\d+){7,}"),  # token ids, which spell a prompt
]
_SWITCHES = ("true", "false", "none", "token")  # as in RAY_AUTH_MODE=token
_LEAST_SECRET, _LEAST_DATA = 4, 8  # characters; anything shorter is all over any log
# Code in these modules has rows in its hands, or calls the user's code that has.
_HANDLES_DATA = re.compile(r"pitstop\.(tasks|rollout|user_code|controller\.preflight\.(prompts|unused_columns))\b")


class Redactor:
    """Hides the values that it knows to be secrets or data, and whatever else looks like a secret."""

    def __init__(self, config: Config, environ: Mapping[str, str], tasks: Iterable[Task]) -> None:
        variables = [*config.trainer.env.items(), *config.engine.env.items(), *config.teacher.env.items()]
        secrets = [value for _, value in variables]
        named = [value for name, value in environ.items() if re.search(f"{_SECRET_NAME}|pass", name, re.I)]
        secrets += [value for value in named if value.lower() not in _SWITCHES]
        secrets += [*_secret_arguments(config.engine.args), *_secret_arguments(config.teacher.args)]
        for args in (config.judge.args, config.environment.verifiers_args, *config.reward.args.values()):
            secrets += _secret_arguments(args)
        for words in (config.environment.argv, *map(str.split, config.environment.mcp_entries)):
            secrets += _secret_arguments(list(itertools.dropwhile(lambda word: word[:1] != "-", words)))
        secrets += [environ.get(name, "") for name in config.environment.pass_env]
        secrets.append(environ.get(config.judge.key_variable or "", ""))
        with suppress(InputError, OSError):
            secrets.append(user_token(create=False))
        data = _texts(
            [config.data.system, config.data.prompt_template, config.judge.rubric, [task.columns for task in tasks]]
        )
        known = {*_spellings(secrets, _LEAST_SECRET), *_spellings(data, _LEAST_DATA)}
        self._known = sorted(known, key=len, reverse=True)
        self._assignments = [
            re.compile(rf"(\b{re.escape(name)}['\"]?(?:=|: ?)['\"]?)[^\s'\",]+") for name, _ in variables
        ]

    def __call__(self, text: str) -> str:
        for known in self._known:
            text = text.replace(known, HIDDEN)
            if len(known) > _LEAST_DATA and known[:_LEAST_DATA] in text:
                text = _without_beginnings(text, known)
        for shape in (*self._assignments, *_SHAPES):
            text = shape.sub(rf"\g<1>{HIDDEN}", text)
        return text


def message_of(error: BaseException) -> str:
    """Returns an error's message, unless that may quote a row, or anything that the user's code has made of one."""
    modules = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_tb(error.__traceback__))
    near_data = isinstance(error, RewardError | TooManyFailuresError) or any(map(_HANDLES_DATA.match, modules))
    # Workers are sent token ids, and never text.
    if not near_data or isinstance(error, WorkerError | RefitError | LogprobGapError | RehearsalError):
        return str(error)
    causes = [name for name in re.findall(r"\b\w+Error\b", str(error)) if hasattr(builtins, name)]
    places = re.findall(r"^  at (\S+\.py, line \d+):", str(error), re.MULTILINE)
    clues = "; ".join(dict.fromkeys([*causes, *places]))
    return "(its message is left out, since it may quote the data)" + (f" {clues}" if clues else "")


def _secret_arguments(args: dict[str, Any] | list[str]) -> Iterator[str]:
    """Yields the texts among an engine's arguments, except short words under a name that suggests no secret."""
    if isinstance(args, list):  # each flag is followed by its values
        flags = [flag.replace("=", "\0", 1).split("\0") for flag in "\0".join(["", *args]).split("\0--")]
        args = {f"{name} {place}": values for place, (name, *values) in enumerate(flags)}
    for name, value in args.items():
        is_secret = re.search(f"{_SECRET_NAME}|pass|header", name, re.I)
        texts = [str(value)] if is_secret and isinstance(value, int) else _texts(value)
        yield from (text for text in texts if is_secret or not re.fullmatch(r"[a-z0-9_.]{1,16}", text))


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, Mapping | list | tuple):
        for inner in value.values() if isinstance(value, Mapping) else value:
            yield from _texts(inner)


def _spellings(texts: Iterable[str], least: int) -> Iterator[str]:
    """Yields each line of each text as it is, and as Python and JSON escape it."""
    for line in (line.strip() for text in texts for line in text.splitlines()):
        if len(line) >= least:
            yield from (line, repr(line)[1:-1], json.dumps(line)[1:-1])


def _without_beginnings(text: str, known: str) -> str:
    """Hides the start of a known text where a line ends with it, as one does that has been cut short."""
    ending = re.compile(f"{re.escape(known[:_LEAST_DATA])}.*")
    return ending.sub(lambda found: HIDDEN if known.startswith(found[0]) else found[0], text)

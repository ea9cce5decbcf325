"""Loads reward functions and calls each with the arguments it declares."""

import functools
import importlib.util
import inspect
import math
import pkgutil
import signal
import sys
import threading
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any

from pitstop.errors import RewardError
from pitstop.tasks import math_reward
from pitstop.tasks.dataset import Task

BUILT_IN: dict[str, Callable[..., float]] = {"math": math_reward.math}
_ANSWER_CHECKS = {"math": math_reward.check_answer}


class Reward:
    def __init__(self, spec: str) -> None:
        self.name = spec.rpartition(":")[2]
        self._label = f"the reward {Path(spec).name}"
        self._function = _load(spec)
        self._check_answer = _ANSWER_CHECKS.get(spec)
        try:
            parameters = inspect.signature(self._function).parameters.values()
        except ValueError:
            raise RewardError(f"{self._label} has no signature; wrap it in a function with named arguments") from None
        self._takes_all = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters)
        named = [p for p in parameters if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)]
        self._takes = {parameter.name for parameter in named}
        self._needs = {parameter.name for parameter in named if parameter.default is parameter.empty}

    def check(self, tasks: Sequence[Task]) -> None:
        """Refuses tasks that lack an argument the function needs."""
        offered = _arguments(tasks[0], "", False)
        if missing := sorted(self._needs - offered.keys()):
            raise RewardError(
                f"{self._label} takes {', '.join(missing)}, which {tasks[0].where} does not have; "
                f"a reward can take {', '.join(offered)}"
            )
        if "answer" in self._needs and (task := next((task for task in tasks if task.answer in (None, "")), None)):
            raise RewardError(
                f"{self._label} needs an answer, and {task.where} has none; "
                f"data.answer_column can name one of {', '.join(task.columns)}"
            )
        if not self._check_answer:
            return
        for task in tasks:
            try:
                self._check_answer(task.answer)
            except ValueError as error:
                raise RewardError(f"{task.where}: {error}, which {self._label} needs") from None

    async def __call__(self, task: Task, completion: str, stopped: bool) -> float:
        offered = _arguments(task, completion, stopped)
        arguments = {name: value for name, value in offered.items() if self._takes_all or name in self._takes}
        on = f"on {task.where} with the completion {completion!r:.200}"
        try:
            # Plain functions stay on the main thread: math-verify, which many use, times out by signal.
            with _interruptible():
                result = self._function(**arguments)
            if inspect.isawaitable(result):
                result = await result
        except (Exception, SystemExit) as error:
            raise RewardError(f"{self._label} raised {_described(error, self._function)}\n  {on}") from None
        try:
            value = math.nan if isinstance(result, str | bytes) else float(result)
        except (TypeError, ValueError, OverflowError):
            value = math.nan
        if not math.isfinite(value):
            raise RewardError(f"{self._label} returned {result!r:.60}, which is not a finite number\n  {on}")
        return value


def load_rewards(specs: Sequence[str]) -> list[Reward]:
    rewards = [Reward(spec) for spec in specs]
    names = [reward.name for reward in rewards]
    if repeated := next((name for name in names if names.count(name) > 1), None):
        raise RewardError(f"two rewards are named {repeated}; each is logged under its name, so rename one")
    return rewards


@contextmanager
def _interruptible() -> Iterator[None]:
    """asyncio answers Ctrl-C only between awaits, and a plain function may never get to one."""
    usual = signal.getsignal(signal.SIGINT)
    if not callable(usual) or threading.current_thread() is not threading.main_thread():
        yield
        return
    signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, usual)


def _arguments(task: Task, completion: str, stopped: bool) -> dict[str, Any]:
    ours = {"completion": completion, "prompt": task.prompt, "answer": task.answer, "stopped": stopped}
    return ours | {name: value for name, value in task.columns.items() if name not in ours}


def _load(spec: str) -> Callable[..., Any]:
    if spec in BUILT_IN:
        return BUILT_IN[spec]
    source, colon, name = spec.rpartition(":")
    if not colon:
        raise RewardError(f"unknown reward {spec!r}; use {', '.join(BUILT_IN)}, or file.py:function for your own")
    if source.endswith(".py") and not Path(source).is_file():
        raise RewardError(f"the reward file {source} does not exist")
    try:
        module = _import_file(source) if source.endswith(".py") else pkgutil.resolve_name(source)
    except (Exception, SystemExit) as error:
        raise RewardError(f"importing {source} raised {_described(error, source)}") from None
    if not callable(function := getattr(module, name, None)):
        own = [key for key, value in vars(module).items() if getattr(value, "__module__", None) == module.__name__]
        raise RewardError(f"{source} has no function {name!r}; it has {', '.join(own) or 'none'}")
    return function


@functools.cache
def _import_file(path: str) -> ModuleType:
    spec = importlib.util.spec_from_file_location(f"pitstop_rewards_{len(sys.modules)}", path)
    assert spec and spec.loader
    sys.modules[spec.name] = module = importlib.util.module_from_spec(spec)
    sys.path.append(str(Path(path).parent))  # so that it can import the files beside it
    spec.loader.exec_module(module)
    return module


def _described(error: BaseException, source: Any) -> str:
    """The error, and the last line of the user's own file that it passed through."""
    file = source if isinstance(source, str) else getattr(getattr(source, "__code__", None), "co_filename", None)
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename == file]
    mine = frames and source not in BUILT_IN.values()
    at = f"\n  at {frames[-1].filename}, line {frames[-1].lineno}: {frames[-1].line}" if mine else ""
    return f"{type(error).__name__}: {error}{at}"

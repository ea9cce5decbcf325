"""Describes and logs the failures of rewards, environments and agents, and ends a run that has too many."""

import inspect
import math
import re
import time
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from pitstop.errors import PitstopError
from pitstop.tasks.episode import Episode
from pitstop.tasks.task import Task
from pitstop.user_code import as_number, described, with_traceback

FAILURE_LOG = "failures.log"


class EpisodeError(PitstopError):
    """The user's environment or agent raised, took too long, never asked for a reply, or did not return a number."""


class PlayAgain(Exception):
    """An episode's prompts may not have been the chat template's. Those of every later episode will be."""


class TooManyFailuresError(PitstopError):
    """More of a batch's episodes have failed than `rollout.max_failed` allows."""


def raised_by(label: str, function: Callable[..., Any], raised: BaseException, task: Task) -> EpisodeError:
    """Returns the error of an episode whose function has raised. `label` is what the message calls that function."""
    error = raised.exceptions[0] if isinstance(raised, BaseExceptionGroup) else raised
    what = described(error, inspect.unwrap(function))
    return with_traceback(EpisodeError(f"{label} raised {what}\n  on {task.where}"), error)


def returned_reward(label: str, result: Any, task: Task) -> float | None:
    """Returns what an episode's function has returned, or raises EpisodeError unless that is a reward or None."""
    if result is not None and not math.isfinite(as_number(result)):
        raise EpisodeError(f"{label} returned {result!r:.60}, not a finite number or None\n  on {task.where}")
    return None if result is None else as_number(result)


def check_failures(episodes: Sequence[Episode], max_failed: float) -> None:
    """Raises, with the commonest error, if more than that share of the episodes have failed, or all of them."""
    errors = [episode.error for episode in episodes if episode.error is not None]
    if not errors or (len(errors) < len(episodes) and len(errors) / len(episodes) <= max_failed):
        return
    [(kind, count)] = Counter(map(_kind_of, errors)).most_common(1)
    alike = [error for error in errors if _kind_of(error) == kind]
    [(first_line, _)] = Counter(error.partition("\n")[0] for error in alike).most_common(1)
    verdict = f"more than rollout.max_failed = {max_failed:g} allows" if max_failed < 1 else "which leaves none"
    raise TooManyFailuresError(
        f"{len(errors):,} of {len(episodes):,} episodes failed, {verdict}. The commonest error, of {count:,}:\n"
        + next(error for error in alike if error.startswith(first_line))
    )


class FailureLog:
    """Writes every failure to a file with its traceback, and shows the first of each kind on the console."""

    def __init__(self, logs: Path, say: Callable[[str], None]) -> None:
        self._path, self._say = logs / FAILURE_LOG, say
        self._shown: set[str] = set()

    def failed_try(self, error: Exception) -> None:
        """Records one call of a reward, or one play of an environment, that has failed."""
        self._record("a try failed", str(error), *getattr(error, "__notes__", ()))

    def failed_episode(self, episode: Episode) -> None:
        assert episode.error is not None
        self._record(f"an episode of {episode.task.where} is left out", episode.error)

    def _record(self, event: str, error: str, *details: str) -> None:
        # A full disk must not turn a failure that the run can survive into one that it cannot.
        with suppress(OSError), self._path.open("a", encoding="utf-8", errors="backslashreplace") as file:
            print(f"{time.strftime('%F %T')} {event}: {error}", *details, sep="\n", end="\n\n", file=file)
        if (kind := _kind_of(error)) not in self._shown:
            self._shown.add(kind)
            self._say(f"warning: {event}: {error}\n  More like it go only to {self._path}")


def _kind_of(error: str) -> str:
    """Returns what errors with one cause share: who failed, how, and at which line. Their values may differ."""
    who_and_how = re.split(r"(?<=returned) |: |\n", error)[0]
    return " ".join([who_and_how, *re.findall(r"\n  at .*", error)[-1:]])

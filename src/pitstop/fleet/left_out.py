"""Keeps the tasks that engines cannot answer out of a run, and ends a run in which most tasks fail."""

from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from pitstop.errors import WorkerError
from pitstop.tasks.task import Task

_RECENT = 256  # tasks, of which at most half may fail
_TOO_MANY = 8  # tasks that crash engines in a row; fewer failures than this end no run, unless no task is left


class RequestError(WorkerError):
    """A request failed on a replica that answers others."""


@dataclass(eq=False)
class TaskHealth:
    """Records whether a task has been found to fail on the engines.

    All groups of a task share one, so that none sends a request once another has been found at fault.
    """

    error: RequestError | None = None
    crashes: bool = False  # one of its requests crashed or hung a replica that had nothing else to do
    # For each replica that was lost with a request of this task since its last answer, the tasks then in flight.
    losses: list[list["TaskHealth"]] = field(default_factory=list, repr=False)

    @property
    def unexplained(self) -> int:
        return sum(not any(suspect.crashes for suspect in suspects) for suspects in self.losses)

    def crashed(self, cause: Exception | None) -> None:
        self.crashes, self.error = True, RequestError(f"a replica was lost with no request but this task's: {cause}")

    def check(self) -> None:
        if self.error:
            raise RequestError(str(self.error))


class LeftOut:
    """Remembers the tasks that failed until the command ends. A resumed run tries them again."""

    def __init__(self, tasks: Sequence[Task] = (), say: Callable[[str], None] = print) -> None:
        """`tasks` are those without which the run cannot go on."""
        self._tasks, self._say = tasks, say
        self._health: dict[tuple[str, int], TaskHealth] = defaultdict(TaskHealth)
        self._named: set[tuple[str, int]] = set()
        self._recent: deque[TaskHealth] = deque(maxlen=_RECENT)
        self._ending = ""

    def __len__(self) -> int:
        return len(self._named)

    def health_of(self, task: Task) -> TaskHealth:
        return self._health[_key(task)]

    def answered(self) -> None:
        self._recent.append(TaskHealth())

    def add(self, task: Task) -> None:
        """Reports a failed task, once. Raises if so many have failed that the fault is not theirs."""
        if _key(task) not in self._named:
            self._named.add(_key(task))
            self._recent.append(self.health_of(task))
            error = self.health_of(task).error
            self._say(f"leaving out {task.where} ({len(self)} so far): {str(error).splitlines()[0]}")
            if not self._ending and (reason := self._reason_to_end()):
                self._ending = f"{reason}; check the engine's settings and its log. The last was {task.where}: {error}"
        if self._ending:
            raise WorkerError(self._ending)

    def _reason_to_end(self) -> str | None:
        if self._tasks and all(_key(task) in self._named for task in self._tasks):
            return "every task has failed"
        if sum(health.crashes for health in list(self._recent)[-_TOO_MANY:]) == _TOO_MANY:
            return f"{_TOO_MANY} tasks in a row have crashed an engine"
        failed = sum(health.error is not None for health in self._recent)
        if failed >= _TOO_MANY and 2 * failed > len(self._recent):
            return f"{failed} of the last {len(self._recent)} tasks have failed"
        return None


def _key(task: Task) -> tuple[str, int]:
    """Identifies a task. A row used for training and for validation is one, and generated tasks may share a place."""
    return task.where, hash(str(task.prompt))

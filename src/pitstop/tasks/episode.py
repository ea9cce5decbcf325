"""Defines an episode: one attempt at a task, with its tokens and its rewards."""

import math
from dataclasses import dataclass, field
from typing import Any, Literal, Self

import numpy as np

from pitstop.tasks.image_file import ImageFiles
from pitstop.tasks.saved_instance import SavedInstance
from pitstop.tasks.task import Message, Task
from pitstop.trajectory import Example, Trajectory, joined

ENVIRONMENT = "environment"  # the name of the reward that an environment returns


@dataclass(frozen=True, eq=False)
class Episode:
    """Holds one attempt at a task. Each array has a value for each sampled token, one segment after another."""

    task: Task
    segments: list[Trajectory]  # each ends with a sampled token; only a failed episode may have none
    completion: str  # the last reply's text
    messages: list[Message]  # the turns after the prompt
    stopped: bool  # it ended by itself, not at a bound
    turns: int = 1
    tool_calls: int = 0
    tool_errors: int = 0
    # An agent's other conversations, each as its own `messages` and how many of ours come before them, as `shared`.
    branches: list[dict[str, Any]] = field(default_factory=list)
    observation: str = ""  # what the `reset` of its tools added to the prompt
    instance: SavedInstance | None = None  # of its class of tools, until it has been scored
    longest_turn: int = 0  # in sampled tokens
    reward: float = math.nan  # the weighted sum, once the episode has been scored; NaN if it failed
    rewards: dict[str, float] = field(default_factory=dict)  # by name, before their weights
    unscored: bool = False  # no reward applies to it, so `reward` is its group's mean, and no average counts it
    replica: str = ""  # that sampled it
    teacher: np.ndarray | None = None  # the teacher's logprobs
    began: float = 0.0  # when its group was begun, in Unix seconds
    ended: float = 0.0  # and when that was done
    error: str | None = None  # why it failed, after all retries
    images: ImageFiles = field(default_factory=dict)  # any that its tools, environment or agent have shown

    @classmethod
    def unplayed(cls, task: Task, error: str) -> Self:
        """Returns a failed episode that was never played to its end."""
        return cls(task, [], "", [], stopped=False, turns=0, error=error)

    @property
    def failed(self) -> bool:
        """Says whether it has no reward. Such an episode is never trained on or averaged."""
        return self.error is not None

    @property
    def status(self) -> Literal["completed", "truncated", "failed"]:
        if self.failed:
            return "failed"
        return "completed" if self.stopped else "truncated"

    @property
    def sampled_count(self) -> int:
        return sum(segment.sampled_count for segment in self.segments)

    @property
    def logprobs(self) -> np.ndarray:
        """Returns the engine's logprobs."""
        return joined([segment.logprobs for segment in self.segments])

    @property
    def versions(self) -> np.ndarray:
        """Returns the version of the weights that sampled each token."""
        return joined([segment.versions for segment in self.segments])

    @property
    def distinct_versions(self) -> set[int]:
        return {span.version for segment in self.segments for span in segment.spans}

    def example(self) -> Example:
        """Returns a new example of this episode, which has no advantage yet."""
        return Example(self.segments, reference=self.teacher, reward=self.reward, longest_turn=self.longest_turn)

    def row(self, multi_turn: bool) -> dict[str, Any]:
        """Returns what a file of samples records."""
        extras = {"observation": self.observation, "branches": self.branches}
        turns = {"transcript": self.messages} | {name: value for name, value in extras.items() if value}
        return {
            "task_id": self.task.id,
            "prompt": self.task.prompt,
            "completion": self.completion,
            "reward": self.reward,
            "rewards": self.rewards,
            "stopped": self.stopped,
        } | (turns if multi_turn else {})

"""What the model is asked, and how its answers are scored. The names here are for writing environments."""

from pitstop.tasks.dataset import Task
from pitstop.tasks.session import LimitReached, Reply, Session, ToolCall

__all__ = ["LimitReached", "Reply", "Session", "Task", "ToolCall"]

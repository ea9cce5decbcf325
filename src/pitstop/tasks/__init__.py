"""Defines what the model is asked, and how its answers are scored. The names here are for writing environments."""

from pitstop.tasks.session import LimitReached, Reply, Session, ToolCall
from pitstop.tasks.task import Task

__all__ = ["LimitReached", "Reply", "Session", "Task", "ToolCall"]

from tests.tasks.conftest import environment, play

__all__ = ["environment", "play"]

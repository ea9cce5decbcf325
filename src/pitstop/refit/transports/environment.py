"""Settings for libraries that read them only from the environment."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager

_lock = threading.Lock()


@contextmanager
def defaults(**variables: str) -> Iterator[None]:
    """Sets those that the user has not, and takes them away again so that no other library sees them."""
    with _lock:
        added = {name: value for name, value in variables.items() if name not in os.environ}
        os.environ.update(added)
        try:
            yield
        finally:
            for name in added:
                del os.environ[name]

"""Carries a copy of an episode's instance of a class of tools to the rewards that take `environments`, as in TRL."""

import io
import pickle
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Self

_SAVED_BYTES = 1 << 20  # of one attribute


@dataclass(frozen=True)
class SavedInstance:
    """Holds an instance's attributes at the end of its episode. Only a reward's process imports its class again."""

    kind: bytes | None
    attributes: dict[str, bytes]

    @classmethod
    def of(cls, instance: object) -> Self:
        """Leaves out what is large or cannot be pickled, such as a connection."""
        state: Any = object.__getstate__(instance)
        parts = state if isinstance(state, tuple) else [state]  # a pair if there are slots
        saved = {name: _pickled(value) for part in parts if part for name, value in part.items()}
        return cls(_pickled(type(instance)), {name: value for name, value in saved.items() if value})

    def restored(self) -> object:
        """Returns a copy of the instance, which does not clean up a second time when it is deleted."""
        bases = (pickle.loads(self.kind),) if self.kind else ()
        kind: Any = type(bases[0].__name__ if bases else "Environment", bases, {"__del__": lambda _: None})
        instance = kind.__new__(kind)
        for name, value in self.attributes.items():
            object.__setattr__(instance, name, pickle.loads(value))
        return instance


class _Limited(io.BytesIO):
    """Refuses to grow large, so that pickling a model or a dataset ends early."""

    def write(self, data: Any) -> int:
        if self.tell() + memoryview(data).nbytes > _SAVED_BYTES:
            raise OverflowError
        return super().write(data)


def _pickled(value: object) -> bytes | None:
    with suppress(Exception):
        pickle.dump(value, file := _Limited(), pickle.HIGHEST_PROTOCOL)
        return file.getvalue()
    return None

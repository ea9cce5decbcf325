"""Keeps the responses to which a later request of the Responses API may refer, apart for each key."""

from collections.abc import Callable
from itertools import islice
from typing import NamedTuple

from pitstop.gateway.apis.exchange import NotStoredError
from pitstop.gateway.apis.reading import Json

MAX_RESPONSES = 1024  # for each key; the oldest go first


class _Stored(NamedTuple):
    given: list[Json]  # the items of its input, those of earlier responses included
    output: list[Json]


class StoredResponses:
    """Holds the responses of one key."""

    def __init__(self) -> None:
        self._responses: dict[str, _Stored] = {}

    def add(self, id: str, given: list[Json], output: list[Json]) -> None:
        """Keeps a response. An agent may send its whole history each time, so equal items are kept only once."""
        last = next(reversed(self._responses.values()), _Stored([], [])).given
        shared = [old if old == new else new for old, new in zip(last, given, strict=False)]
        self._responses[id] = _Stored(shared + given[len(shared) :], output)
        if len(self._responses) > MAX_RESPONSES:
            del self._responses[next(iter(self._responses))]

    def conversation(self, id: str) -> list[Json]:
        """Returns the items that led to a response, and then its own."""
        if id not in self._responses:
            raise NotStoredError(f"Previous response with id {id!r:.80} not found.")
        return [*self._responses[id].given, *self._responses[id].output]

    def item(self, id: str) -> Json:
        """Returns one item of a response's output. Its id differs from the response's only before and after the hex."""
        stored = self._responses.get("resp_" + id.partition("_")[2].partition("_")[0], _Stored([], []))
        for item in stored.output:
            if item["id"] == id:
                return item
        raise NotStoredError(f"Item with id {id!r:.80} not found.")


class ResponseStores:
    """Holds the responses of every key, and forgets those of keys that no longer open anything."""

    def __init__(self, is_open: Callable[[str], bool]) -> None:
        self._is_open = is_open
        self._stores: dict[str, StoredResponses] = {}

    def of(self, key: str) -> StoredResponses:
        """Returns a key's responses. Each new key has a few others looked at in turn, so closed ones cannot pile up."""
        if key not in self._stores:
            for other in list(islice(self._stores, 8)):
                store = self._stores.pop(other)
                if self._is_open(other):
                    self._stores[other] = store
            self._stores[key] = StoredResponses()
        return self._stores[key]

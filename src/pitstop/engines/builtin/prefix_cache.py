"""Remembers which tokens have their keys and values cached, and where. It holds no tensors."""

from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

_EMPTY = np.empty(0, np.int64)


@dataclass(eq=False)
class _Node:
    """Holds a run of tokens that follows its parent's, and the place of each."""

    tokens: np.ndarray
    places: np.ndarray
    parent: "_Node | None" = None
    children: "dict[int, _Node]" = field(default_factory=dict)  # by their first token


class PrefixCache:
    """Gives each token of finished sequences a place, numbered from 0, in a radix tree.

    Sequences share the places of the prefix that they have in common. When places run out, the sequence that finished
    longest ago loses tokens from its end. `capacity` is the most places that there will ever be.
    """

    def __init__(self, capacity: int) -> None:
        self._root = _Node(_EMPTY, _EMPTY)
        self._by_age: OrderedDict[_Node, None] = OrderedDict()  # a node precedes its parent, so the first is a leaf
        self._taken, self._limit = np.zeros(capacity, bool), capacity
        self.size = 0  # in tokens

    def length(self, tokens: np.ndarray) -> int:
        """Returns how many of the first tokens are cached."""
        return self._find(tokens)[1]

    def load(self, tokens: np.ndarray) -> np.ndarray:
        """Returns the places of the longest cached prefix, for the caller to copy.

        A sequence that `tokens` continues becomes the first to be evicted, since the copy will be inserted again.
        """
        path, length = self._find(tokens)
        places = np.concatenate([node.places for node in path])
        if 0 < length == len(places) and not path[-1].children:
            self._by_age.move_to_end(path[-1], last=False)
        return places[:length]

    def insert(self, sequences: Sequence[np.ndarray]) -> list[tuple[int, np.ndarray]]:
        """Adds as much of the sequences as fits. For each, returns its first new token's index and the places to fill.

        None of them evicts another, so no place is returned twice.
        """
        protected: set[_Node] = set()
        return [self._insert(tokens, protected) for tokens in sequences]

    def resize(self, limit: int) -> tuple[np.ndarray, np.ndarray]:
        """Gives up the places from `limit` on. Returns those that the caller must copy, and the places to copy to."""
        self._evict(limit, protected=set())
        sources = limit + np.flatnonzero(self._taken[limit : self._limit]) if self.size else _EMPTY
        self._limit, self._taken[sources] = limit, False
        self.size -= len(sources)
        targets, left = self._allocate(len(sources)), len(sources)
        for node in reversed(self._by_age):
            if not left:
                break
            moved = node.places >= limit
            node.places[moved] = targets[np.searchsorted(sources, node.places[moved])]
            left -= int(moved.sum())
        return sources, targets

    def clear(self) -> None:
        self._evict(0, protected=set())

    def _find(self, tokens: np.ndarray) -> tuple[list[_Node], int]:
        """Returns the nodes of the longest cached prefix, from the root, and its length. It may end within the last."""
        path, length = [self._root], 0
        while length < len(tokens) and (node := path[-1].children.get(int(tokens[length]))):
            path.append(node)
            shared = _shared_length(node.tokens, tokens[length:])
            length += shared
            if shared < len(node.tokens):
                break
        return path, length

    def _insert(self, tokens: np.ndarray, protected: set[_Node]) -> tuple[int, np.ndarray]:
        path, length = self._find(tokens)
        if beyond := sum(len(node.tokens) for node in path) - length:
            path[-1] = self._split(path[-1], len(path[-1].tokens) - beyond)
        self._touch(path, protected)
        self._evict(self._limit - (len(tokens) - length), protected)
        places = self._allocate(min(len(tokens) - length, self._limit - self.size))
        if len(places):
            last, new = path[-1], tokens[length : length + len(places)]
            if last.children or last is self._root:
                last = path[-1].children[int(new[0])] = _Node(new[:0], _EMPTY, path[-1])
                self._touch([*path, last], protected)
            last.tokens, last.places = np.concatenate([last.tokens, new]), np.concatenate([last.places, places])
        return length, places

    def _split(self, node: _Node, length: int) -> _Node:
        """Moves a node's first tokens into a new parent, and returns that."""
        assert node.parent is not None
        head = _Node(node.tokens[:length].copy(), node.places[:length].copy(), node.parent)
        node.parent.children[int(head.tokens[0])] = head
        node.tokens, node.places, node.parent = node.tokens[length:].copy(), node.places[length:].copy(), head
        head.children[int(node.tokens[0])] = node
        return head

    def _touch(self, path: list[_Node], protected: set[_Node]) -> None:
        for node in reversed(path[1:]):
            self._by_age[node] = None
            self._by_age.move_to_end(node)
            protected.add(node)

    def _allocate(self, count: int) -> np.ndarray:
        """Takes the lowest free places, which are the last that `resize` would have to move."""
        if not count:
            return _EMPTY
        self.size += count
        places = np.flatnonzero(~self._taken[: self.size])[:count]
        self._taken[places] = True
        return places

    def _evict(self, size: int, protected: set[_Node]) -> None:
        """Evicts tokens until `size` are left, or only those of protected nodes."""
        while self.size > max(0, size) and (node := next(iter(self._by_age))) not in protected:
            length = max(0, len(node.tokens) - (self.size - size))
            self._taken[node.places[length:]] = False
            self.size -= len(node.tokens) - length
            if not length:
                assert node.parent is not None
                del node.parent.children[int(node.tokens[0])], self._by_age[node]
            node.tokens, node.places = node.tokens[:length], node.places[:length]


def _shared_length(ours: np.ndarray, theirs: np.ndarray) -> int:
    length = min(len(ours), len(theirs))
    differs = ours[:length] != theirs[:length]
    return int(differs.argmax()) if differs.any() else length

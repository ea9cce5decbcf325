"""Lays sequences out in one row that holds each common prefix once."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate

import numpy as np
import torch

from pitstop.trainers.packing import by_prefix

TILE_QUERIES = 128
BUNDLE_KEYS = 1 << 15


@dataclass(frozen=True)
class Tile:
    """Holds consecutive places of the row, with all the places that any of them attends to."""

    queries: slice
    keys: torch.Tensor


@dataclass(frozen=True)
class Bundle(Tile):
    """Holds whole branches. The keys are each one's path in turn, which ends with its queries, so it needs no mask."""

    bounds: torch.Tensor  # [2, branches + 1], int32: where each branch starts among the queries, and among the keys
    max_queries: int
    max_keys: int


class PrefixLayout:
    """Says where each token lies in the row, and which tokens it attends to.

    The sequences form a tree, and the row lists it depth first: each sequence, in dictionary order, adds a branch of
    the tokens that follow what it has in common with the one before. A token attends to its path from the root.
    """

    def __init__(self, sequences: Sequence[np.ndarray], device: torch.device) -> None:
        self._device = device
        self._branches: list[tuple[slice, torch.Tensor]] = []  # its places, and the path that ends with them
        path = torch.arange(0)
        self.paths = [path] * len(sequences)  # for each sequence, the places of its tokens, in host memory
        pieces, length = [], 0
        for index, common in by_prefix(sequences):
            pieces.append(np.asarray(sequences[index][common:], np.int64))
            start, length = length, length + len(pieces[-1])
            self.paths[index] = path = torch.cat([path[:common], torch.arange(start, length)])
            if length > start:
                self._branches.append((slice(start, length), path))

        positions, ends = torch.empty(2, length, dtype=torch.long)
        for places, path in self._branches:
            positions[path], ends[path] = torch.arange(len(path)), places.stop
        self.tokens = torch.from_numpy(np.concatenate(pieces)).to(device)
        self.positions = positions.to(device)  # of each token in its sequences
        self.longest = max(map(len, sequences))
        self._ends = ends.to(device)  # the place after the last one that attends to each

    def visible(self, tile: Tile, window: int | None) -> torch.Tensor:
        """Returns whether each of the tile's queries attends to each of its keys, as [queries, keys]."""
        queries = torch.arange(tile.queries.start, tile.queries.stop, device=self._device)[:, None]
        visible = (tile.keys <= queries) & (queries < self._ends[tile.keys])
        if window is not None:
            visible &= self.positions[queries] - self.positions[tile.keys] < window
        return visible

    @cached_property
    def tiles(self) -> list[Tile]:
        tiles, length = [], len(self.tokens)
        for places, path in self._branches:
            for start in range(places.start + -places.start % TILE_QUERIES, places.stop, TILE_QUERIES):
                stop = min(start + TILE_QUERIES, length)
                # Depth first, whatever a tile attends to before its start is on the path of its first token.
                keys = torch.cat([path[path < start], torch.arange(start, stop)])
                tiles.append(Tile(slice(start, stop), keys.to(self._device)))
        return tiles

    @cached_property
    def bundles(self) -> list[Bundle]:
        runs: list[list[tuple[slice, torch.Tensor]]] = []
        room = 0
        for places, path in self._branches:
            if len(path) > room:
                runs.append([])
                room = BUNDLE_KEYS
            runs[-1].append((places, path))
            room -= len(path)
        return list(map(self._bundle, runs))

    def _bundle(self, branches: Sequence[tuple[slice, torch.Tensor]]) -> Bundle:
        places, paths = zip(*branches, strict=True)
        queries, keys = [each.stop - each.start for each in places], list(map(len, paths))
        bounds = torch.tensor([[0, *accumulate(queries)], [0, *accumulate(keys)]], dtype=torch.int32)
        span = slice(places[0].start, places[-1].stop)
        return Bundle(span, torch.cat(paths).to(self._device), bounds.to(self._device), max(queries), max(keys))

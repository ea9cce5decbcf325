"""Lays sequences out end to end in one row, which may hold each common prefix once."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate

import numpy as np
import torch
import torch.distributed as dist

from pitstop.trainers.packing import by_prefix

TILE_QUERIES = 128
BUNDLE_KEYS = 1 << 15
LONG_BRANCH = 4096  # tokens


@dataclass(frozen=True)
class Tile:
    """Holds consecutive places of the row, with all the places that any of them attends to."""

    queries: slice
    keys: torch.Tensor


@dataclass(frozen=True)
class Block(Tile):
    """Holds an image whose tokens all attend to each other. The keys are the path that ends with it."""


@dataclass(frozen=True)
class Bundle(Tile):
    """Holds whole branches. The keys are each one's path in turn, which ends with its queries, so it needs no mask."""

    bounds: torch.Tensor  # [2, branches + 1], int32: where each branch starts among the queries, and among the keys
    max_queries: int
    max_keys: int

    @property
    def shares_keys(self) -> bool:
        """Says whether any branch attends to more than itself."""
        return len(self.keys) > self.queries.stop - self.queries.start

    @property
    def is_long(self) -> bool:
        """Says whether it is one long branch, with no more than a short prefix."""
        return self.bounds.shape[1] == 2 and _is_long(self.max_queries, self.max_keys)


@dataclass(frozen=True)
class Bundles:
    """Holds a row's bundles as three flat tensors, so that compiled code does not depend on their number or sizes."""

    table: torch.Tensor  # in host memory: each one's number of queries, keys and bounds, `max_queries` and `max_keys`
    keys: torch.Tensor
    bounds: torch.Tensor

    def __iter__(self) -> Iterator[Bundle]:
        queries, keys, bounds, max_queries, max_keys = self.table.view(-1, 5).T.tolist()
        spans = map(slice, [0, *accumulate(queries)], accumulate(queries))
        pairs = (flat.view(2, -1) for flat in self.bounds.split(bounds))
        return map(Bundle, spans, self.keys.split(keys), pairs, max_queries, max_keys)


@dataclass(frozen=True)
class Stack:
    """Holds branches of about one length, for a kernel that needs a row for each sequence."""

    places: torch.Tensor  # [branches, width]: each one's path, and then any places as padding
    new: torch.Tensor  # where the branches' own places are among those, flattened


class PrefixLayout:
    """Says where each token lies in the row, and which tokens it attends to.

    The sequences form a tree, and the row lists it depth first: each sequence, in dictionary order, adds a branch of
    the tokens that follow what it has in common with the one before. A token attends to its path from the root.
    Unless prefixes are `shared`, each sequence is a branch from the root.

    The ranks of a `context` group share the row, and a last branch of zeros makes their parts equal. `tokens` and
    `positions` are this rank's part, and places count in the whole row.
    """

    def __init__(
        self,
        sequences: Sequence[np.ndarray],
        device: torch.device,
        shared: bool = True,
        context: dist.ProcessGroup | None = None,
    ) -> None:
        self._device, self.context = device, context
        rank, ranks = (context.rank(), context.size()) if context else (0, 1)
        self._own = slice(rank, None, ranks)
        self._branches: list[tuple[slice, torch.Tensor]] = []  # its places, and the path that ends with them
        path = torch.arange(0)
        self.paths = [path] * len(sequences)  # for each sequence, the places of its tokens, in host memory
        pieces, length = [], 0
        for index, common in by_prefix(sequences, shared):
            pieces.append(np.asarray(sequences[index][common:]).astype(np.int32))  # from keys to tokens
            start, length = length, length + len(pieces[-1])
            self.paths[index] = path = torch.cat([path[:common], torch.arange(start, length)])
            if length > start:
                self._branches.append((slice(start, length), path))
        self.length = length + -length % ranks
        if self.length > length:
            pieces.append(np.zeros(self.length - length, np.int32))
            self._branches.append((slice(length, self.length), torch.arange(length, self.length)))

        positions, ends = torch.empty(2, self.length, dtype=torch.long)
        for places, path in self._branches:
            positions[path], ends[path] = torch.arange(len(path)), places.stop
        self._positions = positions.to(device)
        self._row = np.concatenate(pieces)
        self.tokens = self.own(torch.from_numpy(self._row)).to(device, torch.long)  # negative for an image's tokens
        self.bidirectional = False  # whether each of those also attends to the rest of its image
        self.positions = self.own(self._positions)  # of each token in its sequences
        self.longest = max((len(path) for _, path in self._branches), default=0)
        self._ends = ends.to(device)  # the place after the last one that attends to each
        self.bundles = self._bundles() if has_flash_attention(device) else None

    def own(self, rows: torch.Tensor) -> torch.Tensor:
        """Returns this rank's part of a tensor that has a row for each place."""
        return rows[self._own].contiguous()

    def visible(self, tile: Tile, window: int | None) -> torch.Tensor:
        """Returns whether each of the tile's queries attends to each of its keys, as [queries, keys]."""
        queries = torch.arange(tile.queries.start, tile.queries.stop, device=self._device)[:, None]
        last = tile.queries.stop - 1 if isinstance(tile, Block) else queries
        visible = (tile.keys <= last) & (queries < self._ends[tile.keys])
        if window is not None:
            visible &= self._positions[queries] - self._positions[tile.keys] < window
        return visible

    @cached_property
    def tiles(self) -> list[Tile]:
        tiles = []
        for places, path in self._branches:
            for start in range(places.start + -places.start % TILE_QUERIES, places.stop, TILE_QUERIES):
                stop = min(start + TILE_QUERIES, self.length)
                # Depth first, whatever a tile attends to before its start is on the path of its first token.
                keys = torch.cat([path[path < start], torch.arange(start, stop)])
                tiles.append(Tile(slice(start, stop), keys.to(self._device)))
        return tiles

    @cached_property
    def blocks(self) -> list[Block]:
        blocks = []
        for places, path in self._branches:
            edges = places.start + np.flatnonzero(np.diff(self._row[places] < 0, prepend=False, append=False))
            for start, stop in edges.reshape(-1, 2).tolist():
                blocks.append(Block(slice(start, stop), path[path < stop].to(self._device)))
        return blocks

    @cached_property
    def stacks(self) -> tuple[list[Stack], torch.Tensor]:
        """Returns stacks that are no larger than the row, and where each place is among their `new` ones in turn."""
        waiting, stacks, listed = sorted(self._branches, key=lambda branch: -len(branch[1])), [], []
        while waiting:
            width = len(waiting[0][1])
            branches = [branch for branch in waiting[: self.length // width] if 2 * len(branch[1]) > width]
            waiting = waiting[len(branches) :]
            places, is_new = torch.arange(width).repeat(len(branches), 1), torch.zeros(len(branches), width).bool()
            for row, (own, path) in enumerate(branches):
                places[row, : len(path)], is_new[row, : len(path)] = path, path >= own.start
            stacks.append(Stack(places.to(self._device), is_new.flatten().nonzero()[:, 0].to(self._device)))
            listed.append(places[is_new])
        return stacks, torch.cat(listed).argsort().to(self._device)

    def _bundles(self) -> Bundles:
        runs: list[list[tuple[int, int]]] = []  # each branch's number of queries and of keys
        room = 0
        for places, path in self._branches:
            alone = _is_long(places.stop - places.start, len(path))
            if alone or len(path) > room:
                runs.append([])
                room = 0 if alone else BUNDLE_KEYS
            runs[-1].append((places.stop - places.start, len(path)))
            room -= len(path)
        table, bounds = [], []
        for queries, keys in (zip(*run, strict=True) for run in runs):
            table += [sum(queries), sum(keys), 2 * len(keys) + 2, max(queries), max(keys)]
            bounds += [0, *accumulate(queries), 0, *accumulate(keys)]
        paths = torch.cat([path for _, path in self._branches]).to(self._device)
        return Bundles(torch.tensor(table), paths, torch.tensor(bounds, dtype=torch.int32).to(self._device))


def has_flash_attention(device: torch.device) -> bool:
    if device.type != "cuda" or not torch.backends.cuda.is_flash_attention_available():
        return False
    return torch.cuda.get_device_capability(device)[0] >= 8  # Ampere


def _is_long(queries: int, keys: int) -> bool:
    return keys >= LONG_BRANCH and 3 * queries >= 2 * keys

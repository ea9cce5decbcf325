"""Divides a batch between ranks and into micro-batches, keeping sequences with a common prefix together.

A sequence is given as its tokens, or as its `Trajectory.keys`.
"""

import math
from bisect import bisect_left
from collections import deque
from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import Literal

import numpy as np

# A micro-batch is one row with its sequences end to end (`packed`), which may hold a common prefix once (`shared`).
# Only for a model that cannot take such a row is it a row for each sequence, as long as the longest (`padded`).
Packing = Literal["packed", "shared", "padded"]


def by_prefix(sequences: Sequence[np.ndarray], shared: bool = True) -> Iterator[tuple[int, int]]:
    """Yields each sequence's index, and how many leading tokens it has in common with the one yielded before it.

    They come in dictionary order, in which no earlier sequence has more in common with one than its neighbour has.
    Unless prefixes are `shared`, none count as common.
    """
    previous = np.zeros(0, np.int32)
    # Big-endian bytes sort as the ids do.
    for index in sorted(range(len(sequences)), key=lambda index: np.asarray(sequences[index], ">u8").tobytes()):
        yield index, _common(previous, sequences[index]) if shared else 0
        previous = sequences[index]


def _common(first: np.ndarray, second: np.ndarray) -> int:
    length = min(len(first), len(second))
    differs = np.not_equal(first[:length], second[:length])
    return int(differs.argmax()) if differs.any() else length


def pack(sequences: Sequence[np.ndarray], ranks: int, budget: int, packing: Packing) -> list[list[list[int]]]:
    """Returns each rank's micro-batches, as indices into `sequences`.

    A micro-batch has at most `budget` tokens to compute, unless it is one longer sequence.
    Ranks run their collectives in step, so all get the same number of micro-batches, some perhaps empty.
    """
    inputs = [sequence[:-1] for sequence in sequences]  # the last token is only predicted
    shares = _padded(inputs, ranks, budget) if packing == "padded" else _rows(inputs, ranks, budget, packing)
    most = max(1, *map(len, shares))
    return [share + [[] for _ in range(most - len(share))] for share in shares]


def computed_tokens(sequences: Sequence[np.ndarray], packing: Packing) -> int:
    """Returns how many tokens the model computes for a micro-batch of these sequences."""
    inputs = [sequence[:-1] for sequence in sequences]
    if packing == "padded":
        return len(inputs) * max(map(len, inputs), default=0)
    return sum(len(inputs[index]) - common for index, common in by_prefix(inputs, packing == "shared"))


def _padded(inputs: Sequence[np.ndarray], ranks: int, budget: int) -> list[list[list[int]]]:
    longest_first = sorted(range(len(inputs)), key=lambda index: -len(inputs[index]))
    shares = []
    for rank in range(ranks):
        share, micro_batches = longest_first[rank::ranks], []
        while share:
            rows = max(1, budget // max(1, len(inputs[share[0]])))
            micro_batches.append(share[:rows])
            share = share[rows:]
        shares.append(micro_batches)
    return shares


def _rows(inputs: Sequence[np.ndarray], ranks: int, budget: int, packing: Packing) -> list[list[list[int]]]:
    order = _SortedSequences(inputs, packing == "shared")
    runs = order.split(budget)
    if ranks > 1 and runs:
        # A round lasts as long as its largest micro-batch, so take the least limit that needs no more rounds.
        slots = ranks * math.ceil(len(runs) / ranks)
        limits = range(min(budget, max(map(len, inputs))), budget + 1)
        runs = order.split(limits[bisect_left(limits[:-1], True, key=lambda limit: len(order.split(limit)) <= slots)])
    runs.sort(key=lambda run: -order.tokens(*run))
    shares: list[list[list[int]]] = [[] for _ in range(ranks)]
    for number, (start, stop) in enumerate(runs):
        round_, turn = divmod(number, ranks)
        shares[-1 - turn if round_ % 2 else turn].append(order.indices[start:stop])
    return shares


class _SortedSequences:
    """Sorts sequences into dictionary order, in which each group is a consecutive run, and so is each micro-batch."""

    def __init__(self, inputs: Sequence[np.ndarray], shared: bool) -> None:
        pairs = list(by_prefix(inputs, shared))
        self.indices = [index for index, _ in pairs]
        self._common = [common for _, common in pairs]
        self._new_before = [0, *accumulate(len(inputs[index]) - common for index, common in pairs)]

    def tokens(self, start: int, stop: int) -> int:
        return self._common[start] + self._new_before[stop] - self._new_before[start]

    def split(self, limit: int) -> list[tuple[int, int]]:
        """Returns runs of at most `limit` tokens that recompute the fewest tokens and, on a tie, are fewest.

        A boundary costs the tokens that its two sides have in common, so boundaries fall between groups where they can.
        """
        # The cost of splitting all that comes before a place, and where its last run then starts.
        cost, last_start = (0, 0), [0]
        # Places where the last run may still start, with the cost of that: cheapest and earliest first.
        starts: deque[tuple[tuple[int, int], int]] = deque()
        for place, common in enumerate(self._common):
            cost = (cost[0] + common, cost[1] + 1)
            while starts and starts[-1][0] > cost:
                starts.pop()
            starts.append((cost, place))
            while len(starts) > 1 and self.tokens(starts[0][1], place + 1) > limit:
                starts.popleft()
            cost, start = starts[0]
            last_start.append(start)
        runs, stop = [], len(self.indices)
        while stop:
            runs.append((last_start[stop], stop))
            stop = last_start[stop]
        return runs

"""Shares a batch out between ranks and cuts each share into micro-batches."""

from collections.abc import Sequence


def pack(lengths: Sequence[int], ranks: int, budget: int) -> list[list[list[int]]]:
    """For each rank, its micro-batches, as indices into `lengths`.

    A micro-batch, padded to its longest sequence, has at most `budget` tokens, unless it is one longer sequence.
    Ranks run their collectives in step, so all get the same number of micro-batches, some perhaps empty.
    """
    longest_first = sorted(range(len(lengths)), key=lambda index: -lengths[index])
    shares = []
    for rank in range(ranks):
        share, micro_batches = longest_first[rank::ranks], []
        while share:
            rows = max(1, budget // lengths[share[0]])
            micro_batches.append(share[:rows])
            share = share[rows:]
        shares.append(micro_batches)
    most = max(map(len, shares))
    return [share + [[] for _ in range(most - len(share))] for share in shares]

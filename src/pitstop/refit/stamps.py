"""A region starts with a stamp that changes before any other byte does.

A receiver that maps the region reads the stamp after it has copied, so even one that outstayed its lease knows whether
what it copied was whole.
"""

import itertools

import torch

HEADER_BYTES = 256
_next = itertools.count(1)


def restamp(region: torch.Tensor) -> int:
    stamp = next(_next)
    region[:8].view(torch.int64).fill_(stamp)
    return stamp


def stamp_in(region: torch.Tensor) -> int:
    return int(region[:8].view(torch.int64).item())

"""Reads and writes a Hugging Face folder for ranks that each hold some boxes of it."""

import functools
from collections import defaultdict, deque
from collections.abc import Mapping
from math import prod
from pathlib import Path

import torch
import torch.distributed as dist
from safetensors import SafetensorError

from pitstop.errors import InputError
from pitstop.models.storage import FILE_BYTES, stored_tensors, write_weights
from pitstop.refit.errors import listing
from pitstop.refit.layout.boxes import Box
from pitstop.refit.layout.shards import by_name
from pitstop.refit.model.inventory import Inventory


def read_boxes(folder: Path, inventory: Inventory) -> None:
    """Fills the inventory's shards, and reads nothing else."""
    stored = stored_tensors(folder)
    if missing := sorted(inventory.shapes.keys() - stored.keys()):
        raise InputError(f"the weights in {folder} lack {listing(missing)}")
    for name, box, data in inventory.shards:
        tensor, shape = stored[name], inventory.shapes[name]
        if tensor.shape != shape:
            raise InputError(f"{name} in {folder} is {list(tensor.shape)}, but the config makes it {list(shape)}")
        data.copy_(tensor[box.within(Box.whole(shape))])


def write_boxes(
    folder: Path,
    inventory: Inventory,
    group: dist.ProcessGroup,
    file_bytes: int = FILE_BYTES,
    *,
    aliases: Mapping[str, str] = {},
    others: Mapping[str, torch.Tensor] = {},
) -> None:
    """Writes a model that the ranks' inventories have once between them. It is a collective of a gloo group.

    Rank 0 writes, and holds one file's tensors at a time. It adds the whole tensors in `others`, and stores a tensor
    again under each of its `aliases`.
    """
    mine = inventory.shapes, [(shard.name, shard.box) for shard in inventory.shards]
    everyone = [mine] * group.size()
    dist.all_gather_object(everyone, mine, group)
    shapes = dict(sorted(item for theirs, _ in everyone for item in theirs.items()))
    own = by_name(inventory.shards)
    if group.rank():
        for shard in (shard for name in shapes for shard in own.get(name, ())):
            dist.send(shard.data.cpu().contiguous(), 0, group)
        return

    elsewhere: dict[str, list[tuple[int, Box]]] = defaultdict(list)
    for rank, (_, boxes) in enumerate(everyone[1:], 1):
        for name, box in boxes:
            elsewhere[name].append((rank, box))
    dtype = inventory.shards[0].data.dtype

    def assembled(name: str) -> torch.Tensor:
        whole, outer = torch.empty(shapes[name], dtype=dtype), Box.whole(shapes[name])
        for shard in own.get(name, ()):
            whole[shard.box.within(outer)].copy_(shard.data)
        for rank, box in elsewhere[name]:
            dist.recv(part := torch.empty(box.shape, dtype=dtype), rank, group)
            whole[box.within(outer)] = part
        return whole

    sizes = {name: prod(shape) * dtype.itemsize for name, shape in shapes.items()}
    waiting = deque(shapes)
    # The names under which a tensor is stored follow each other, so that it is assembled once.
    stored = {each: name for name in shapes for each in (name, *(a for a, first in aliases.items() if first == name))}

    @functools.lru_cache(maxsize=1)
    def taken(name: str) -> torch.Tensor:
        waiting.remove(name)
        return assembled(name)

    try:
        write_weights(
            folder,
            {name: sizes[first] for name, first in stored.items()} | {name: t.nbytes for name, t in others.items()},
            lambda name: others[name] if name in others else taken(stored[name]),
            file_bytes,
        )
    except (OSError, SafetensorError):
        for name in waiting:  # the other ranks wait until all that they send has been taken
            assembled(name)
        raise

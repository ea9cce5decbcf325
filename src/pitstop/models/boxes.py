"""Reads and writes a Hugging Face folder for ranks that each hold some boxes of it."""

from collections import defaultdict, deque
from collections.abc import Mapping
from pathlib import Path

import torch
import torch.distributed as dist

from pitstop.errors import InputError
from pitstop.models.storage import FILE_BYTES, stored_tensors, write_weights
from pitstop.refit.errors import listing
from pitstop.refit.layout.boxes import Box
from pitstop.refit.layout.shards import Shard, by_name
from pitstop.refit.model.inventory import Inventory


def read_boxes(folder: Path, inventory: Inventory) -> None:
    """Fills the inventory's shards, and reads nothing else."""
    stored = stored_tensors(folder)
    if missing := sorted(inventory.shapes.keys() - stored.keys()):
        raise InputError(f"the weights in {folder} lack {listing(missing)}")
    own = by_name(inventory.shards)
    for name in list(stored):
        tensor = stored.pop(name)  # a file's pages are unmapped with its last tensor
        if name in own and tensor.shape != (shape := inventory.shapes[name]):
            raise InputError(f"{name} in {folder} is {list(tensor.shape)}, but the config makes it {list(shape)}")
        for _, box, data in own.get(name, ()):
            data.copy_(tensor[box.within(Box.whole(tensor.shape))])


def write_boxes(
    folder: Path,
    inventory: Inventory,
    group: dist.ProcessGroup,
    file_bytes: int = FILE_BYTES,
    *,
    dtype: torch.dtype | None = None,
    aliases: Mapping[str, str] = {},
    others: Mapping[str, torch.Tensor] = {},
) -> None:
    """Writes a model that the ranks' inventories have once between them. It is a collective of a gloo group.

    Rank 0 writes, and holds one whole tensor at a time. It adds the whole tensors in `others`, and stores a tensor
    again under each of its `aliases`. Parameters are cast to `dtype`, if there is one.
    """
    mine = (
        inventory.shapes,
        [(shard.name, shard.box, cast_dtype(inventory, shard, dtype)) for shard in inventory.shards],
    )
    everyone = [mine] * group.size()
    dist.all_gather_object(everyone, mine, group)
    shapes = dict(sorted(item for theirs, _ in everyone for item in theirs.items()))
    dtypes = {name: its_dtype for _, boxes in everyone for name, _, its_dtype in boxes}
    own = by_name(inventory.shards)
    if group.rank():
        for shard in (shard for name in shapes for shard in own.get(name, ())):
            dist.send(shard.data.to(dtypes[shard.name]).cpu().contiguous(), 0, group)
        return

    elsewhere: dict[str, list[tuple[int, Box]]] = defaultdict(list)
    for rank, (_, boxes) in enumerate(everyone[1:], 1):
        for name, box, _ in boxes:
            elsewhere[name].append((rank, box))
    like = {name: torch.empty(shape, dtype=dtypes.get(name, dtype), device="meta") for name, shape in shapes.items()}

    def assembled(name: str) -> torch.Tensor:
        whole, outer = torch.empty_like(like[name], device="cpu"), Box.whole(shapes[name])
        for shard in own.get(name, ()):
            whole[shard.box.within(outer)].copy_(shard.data.to(whole.dtype))
        for rank, box in elsewhere[name]:
            dist.recv(part := whole.new_empty(box.shape), rank, group)
            whole[box.within(outer)] = part
        return whole

    waiting = deque(shapes)
    # The names under which a tensor is stored follow each other, so that it is assembled once.
    stored = {each: name for name in shapes for each in (name, *(a for a, first in aliases.items() if first == name))}
    latest: dict[str, torch.Tensor] = {}

    def taken(name: str) -> torch.Tensor:
        if name not in latest:
            latest.clear()
            waiting.remove(name)
            latest[name] = assembled(name)
        return latest[name]

    try:
        write_weights(
            folder,
            {name: like[first] for name, first in stored.items()} | dict(others),
            lambda name: others[name] if name in others else taken(stored[name]),
            file_bytes,
        )
    except OSError:
        for name in waiting:  # the other ranks wait until all that they send has been taken
            assembled(name)
        raise


def cast_dtype(inventory: Inventory, shard: Shard, dtype: torch.dtype | None) -> torch.dtype:
    """Returns the dtype in which a shard is written. Buffers and integers keep their own."""
    if dtype and shard.data.is_floating_point() and shard.name not in inventory.buffers:
        return dtype
    return shard.data.dtype

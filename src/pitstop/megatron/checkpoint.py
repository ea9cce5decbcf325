"""Reads and writes a Hugging Face folder for ranks that each hold some boxes of it."""

import json
from collections import defaultdict, deque
from collections.abc import Mapping
from contextlib import ExitStack
from math import prod
from pathlib import Path

import torch
import torch.distributed as dist
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file

from pitstop.errors import InputError
from pitstop.refit.boxes import Box
from pitstop.refit.errors import listing
from pitstop.refit.shards import by_name
from pitstop.refit.weights import Inventory

FILE_BYTES = 5 * 10**9
_SINGLE, _INDEX = "model.safetensors", "model.safetensors.index.json"


def read_boxes(folder: Path, inventory: Inventory) -> None:
    """Fills the inventory's shards, and reads nothing else."""
    if (folder / _SINGLE).is_file():
        files = {_SINGLE}
    elif (folder / _INDEX).is_file():
        files = set(json.loads((folder / _INDEX).read_text())["weight_map"].values())
    else:
        raise InputError(f"Megatron loads safetensors, and {folder} has no {_SINGLE}; save the model again")
    with ExitStack() as stack:
        opened = [stack.enter_context(safe_open(folder / file, "pt")) for file in files]
        stored = {name: file for file in opened for name in file.keys()}  # noqa: SIM118
        if missing := sorted(inventory.shapes.keys() - stored.keys()):
            raise InputError(f"the weights in {folder} lack {listing(missing)}")
        for name, box, data in inventory.shards:
            tensor, shape = stored[name].get_slice(name), inventory.shapes[name]
            if tuple(tensor.get_shape()) != shape:
                raise InputError(f"{name} in {folder} is {tensor.get_shape()}, but the config makes it {list(shape)}")
            data.copy_(tensor[box.within(Box.whole(shape))])


def write_boxes(folder: Path, inventory: Inventory, group: dist.ProcessGroup, file_bytes: int = FILE_BYTES) -> None:
    """A collective of all ranks, in a gloo group. Between them their inventories must have the model once.

    Rank 0 writes, and holds one file's tensors at a time.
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
    files = _files(sizes, file_bytes)
    coming = ({name: assembled(name) for name in names} for names in files.values())
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for file in files:
            save_file(next(coming), folder / file, {"format": "pt"})
    except (OSError, SafetensorError):
        deque(coming, maxlen=0)  # the other ranks wait until all that they send has been taken
        raise
    if len(files) > 1:
        where = {name: file for file, names in files.items() for name in names}
        index = {"metadata": {"total_size": sum(sizes.values())}, "weight_map": where}
        (folder / _INDEX).write_text(json.dumps(index, indent=2))


def _files(sizes: Mapping[str, int], limit: int) -> dict[str, list[str]]:
    """Each file's tensors, in the order given."""
    contents: list[list[str]] = []
    room = 0
    for name, size in sizes.items():
        if size > room:
            contents.append([])
            room = limit
        contents[-1].append(name)
        room -= size
    if len(contents) == 1:
        return {_SINGLE: contents[0]}
    return {f"model-{n:05}-of-{len(contents):05}.safetensors": names for n, names in enumerate(contents, 1)}

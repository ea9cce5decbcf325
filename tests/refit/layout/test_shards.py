import pytest
import torch

from pitstop.refit.layout.boxes import Box
from pitstop.refit.layout.shards import locate, runs

BASE = torch.arange(4 * 1 * 6 * 5).view(4, 1, 6, 5)
BOXES = {
    "whole": lambda t: t,
    "slice": lambda t: t[1:3, :, 2:, 1:4],
    "select": lambda t: t[2, 0, :, 3],
    "element": lambda t: t[3, 0, 5, 4],
    "transpose": lambda t: t[1:].permute(3, 1, 0, 2)[:2],
    "unsqueeze": lambda t: t[None, 1],
}
OTHERS = {
    "step": lambda t: t[::2],
    "flatten": lambda t: t.view(-1),
    "reshape": lambda t: t.view(4, 3, 10),
    "broadcast": lambda t: t.expand(4, 2, 6, 5),
}


@pytest.mark.parametrize("take", BOXES.values(), ids=BOXES)
def test_a_view_is_located_as_a_box_of_its_base(take):
    view = take(BASE)
    location = locate(view, BASE.shape)
    inside = BASE[location.box.within(Box.whole(BASE.shape))]
    assert torch.equal(location.as_base(view.clone()), inside)
    again, box = location.as_view(inside.clone(), location.box)
    assert torch.equal(again, view) and box == Box.whole(view.shape)


@pytest.mark.parametrize("take", OTHERS.values(), ids=OTHERS)
def test_a_view_that_is_not_a_box_is_not_mistaken_for_one(take):
    assert locate(take(BASE), BASE.shape) is None


@pytest.mark.parametrize("take", (BOXES | OTHERS).values(), ids=BOXES | OTHERS)
def test_runs_cover_the_bytes_of_a_view(take):
    covered = {index for start, stop in runs(take(BASE)) for index in range(start // 8, stop // 8)}
    assert covered == set(take(BASE).flatten().tolist())

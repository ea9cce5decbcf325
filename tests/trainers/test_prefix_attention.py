import random

import pytest
import torch

from pitstop.trainers.prefix_attention import attend
from pitstop.trainers.prefix_layout import PrefixLayout


def forest():
    """Sequences that branch from one another anywhere, end inside one another, and repeat."""
    draws, sequences = random.Random(0), [[]]
    for _ in range(20):
        stem = draws.choice(sequences)[: draws.randint(1, 200)]
        sequences.append(stem + [draws.randrange(9) for _ in range(draws.choice([0 if stem else 1, 1, 30, 150]))])
    return sequences[1:]


def apart(path, window, query, key, value, sinks=None):
    distance = torch.arange(len(path))[:, None] - torch.arange(len(path))
    visible = (distance >= 0) & (distance < (window or len(path)))
    heads = query.shape[1]
    query, key, value = (
        part.float()[path].repeat_interleave(heads // part.shape[1], 1) for part in (query, key, value)
    )
    scores = (0.2 * torch.einsum("qhd,khd->hqk", query, key)).masked_fill(~visible.to(query.device), -torch.inf)
    if sinks is not None:
        scores = torch.cat([scores, sinks.float()[:, None, None].expand(-1, len(path), 1)], -1)
    return torch.einsum("hqk,khd->qhd", scores.softmax(-1)[..., : len(path)], value)


def test_the_row_holds_each_prefix_once():
    layout = PrefixLayout(sequences := forest(), torch.device("cpu"))
    assert len(layout.tokens) == len({tuple(each[: stop + 1]) for each in sequences for stop in range(len(each))})
    for sequence, path in zip(sequences, layout.paths, strict=True):
        assert layout.tokens[path].tolist() == sequence
        assert layout.positions[path].tolist() == list(range(len(sequence)))


@pytest.mark.parametrize("most", [1, 700, 1 << 15])
@pytest.mark.parametrize("shared", [False, True])
def test_bundles_give_each_place_its_path_and_keep_to_their_size(most, shared, monkeypatch):
    monkeypatch.setattr("pitstop.trainers.prefix_layout.has_flash_attention", lambda _: True)
    monkeypatch.setattr("pitstop.trainers.prefix_layout.LONG_BRANCH", 150)
    monkeypatch.setattr("pitstop.trainers.prefix_layout.BUNDLE_KEYS", most)
    layout, seen = PrefixLayout(forest(), torch.device("cpu"), shared), []
    for bundle in layout.bundles:
        places, (queries, keys) = torch.arange(len(layout.tokens))[bundle.queries], bundle.bounds.diff().tolist()
        assert (max(queries), max(keys)) == (bundle.max_queries, bundle.max_keys)
        assert len(keys) == 1 or sum(keys) <= most
        assert bundle.shares_keys == (keys != queries) and (shared or not bundle.shares_keys)
        assert bundle.is_long == any(k >= 150 and q >= 2 * k / 3 for q, k in zip(queries, keys, strict=True))
        for branch, path in zip(places.split(queries), bundle.keys.split(keys), strict=True):
            assert torch.equal(path[-len(branch) :], branch) and any(torch.equal(path, p) for p in layout.paths)
            seen += branch.tolist()
    assert seen == list(range(len(layout.tokens)))


@pytest.mark.parametrize("shared", [False, True])
def test_stacks_give_each_place_its_path_and_keep_to_their_size(shared):
    layout = PrefixLayout(forest(), torch.device("cpu"), shared)
    stacks, order = layout.stacks
    assert torch.cat([stack.places.flatten()[stack.new] for stack in stacks])[order].tolist() == [*range(layout.length)]
    paths = {int(place): path[: index + 1] for path in layout.paths for index, place in enumerate(path)}
    for stack in stacks:
        width = stack.places.shape[1]
        assert stack.places.numel() <= layout.length
        for row, column in (divmod(index, width) for index in stack.new.tolist()):
            assert torch.equal(stack.places[row, : column + 1], paths[int(stack.places[row, column])])


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("window", "value_size", "sinks"), [(None, 16, False), (7, 16, True), (160, 8, False)])
@pytest.mark.parametrize("sequences", [forest(), [[0]], [[0], [1]]], ids=["forest", "one token", "two roots"])
def test_outputs_and_gradients_are_those_of_each_sequence_apart(
    sequences, window, value_size, sinks, dtype, device, monkeypatch
):
    monkeypatch.setattr("pitstop.trainers.prefix_layout.BUNDLE_KEYS", 700)
    torch.manual_seed(0)
    layout = PrefixLayout(sequences, torch.device(device))
    shapes = [(len(layout.tokens), *shape) for shape in ((4, 16), (2, 16), (2, value_size))] + [(4,)] * sinks
    inputs = [torch.randn(shape, dtype=dtype, device=device, requires_grad=True) for shape in shapes]
    actual = attend(*inputs[:3], layout, 0.2, window, *inputs[3:]).float()[torch.cat(layout.paths)]
    expected = torch.cat([apart(path, window, *inputs) for path in layout.paths])
    weights = torch.randn_like(expected)
    results = [(output, *torch.autograd.grad(output, inputs, weights)) for output in (actual, expected)]
    for ours, theirs in zip(*results, strict=True):
        assert (ours - theirs).norm() <= (1e-5 if dtype == torch.float32 else 2e-2) * (theirs.norm() + 1)
    took_flash = "tiles" not in vars(layout)
    assert took_flash == (device == "cuda" and dtype == torch.bfloat16)


@pytest.mark.gpu
@pytest.mark.parametrize("shared", [False, True])
@pytest.mark.parametrize("sinks", [False, True])
def test_long_branches_give_the_same_on_the_kernel_that_they_take(shared, sinks):
    torch.manual_seed(0)
    sequences = [[1] * 700 + [2] * 3500, [1] * 700 + [3] * 3401, [1] * 700 + [4] * 30, [5] * 9]
    layout = PrefixLayout(sequences, torch.device("cuda"), shared)
    assert [bundle.is_long for bundle in layout.bundles] == [True, True, False]
    shapes = [(len(layout.tokens), heads, 128) for heads in (4, 2, 2)]
    inputs = [torch.randn(shape, dtype=torch.bfloat16, device="cuda", requires_grad=True) for shape in shapes]
    inputs += [torch.linspace(4, 12, 4, device="cuda").bfloat16().requires_grad_()] * sinks
    actual = attend(*inputs[:3], layout, 0.2, None, *inputs[3:]).float()[torch.cat(layout.paths)]
    expected = torch.cat([apart(path, None, *inputs) for path in layout.paths])
    weights = torch.randn_like(expected)
    results = [(output, *torch.autograd.grad(output, inputs, weights)) for output in (actual, expected)]
    for ours, theirs in zip(*results, strict=True):
        assert (ours - theirs).float().norm() <= 2e-2 * theirs.float().norm()


def test_work_and_memory_grow_with_the_row_and_not_with_its_square():
    def cost(groups):
        sequences = [[group] * 200 + [sample] * 50 for group in range(groups) for sample in range(100, 104)]
        layout, kept = PrefixLayout(sequences, torch.device("cpu")), []
        states = torch.randn(len(layout.tokens), 1, 8, requires_grad=True)
        with torch.autograd.graph.saved_tensors_hooks(lambda tensor: kept.append(tensor.numel()), lambda _: None):
            attend(states, states, states, layout)
        assert sum(kept) == 3 * states.numel()
        return sum(layout.visible(tile, None).numel() for tile in layout.tiles)

    assert cost(32) < 4.4 * cost(8)

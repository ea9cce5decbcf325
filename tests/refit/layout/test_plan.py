"""The planner and the bucket layout place every element exactly once."""

import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pitstop.refit import RefitError
from pitstop.refit.layout.boxes import Box, Held, Part
from pitstop.refit.layout.buckets import ALIGNMENT, lay_out
from pitstop.refit.layout.plan import SMALL_BYTES, plan

shapes = st.lists(st.integers(1, 7), max_size=3).map(tuple)
large_shapes = st.tuples(st.sampled_from([1, 3, 576, 129280]), st.integers(1, 20_000) | st.just(5_000_000))
large_models = st.dictionaries(st.sampled_from("abcdefgh"), large_shapes, min_size=1)


@st.composite
def boxes_in(draw, shape):
    ranges = [sorted(draw(st.lists(st.integers(0, n), min_size=2, max_size=2, unique=True))) for n in shape]
    return Box(tuple(start for start, _ in ranges), tuple(stop for _, stop in ranges))


@st.composite
def grids_of(draw, shape):
    edges = [sorted({0, n} | draw(st.sets(st.integers(0, n), max_size=2))) for n in shape]
    cells = itertools.product(*map(itertools.pairwise, edges))
    return [Box(tuple(start for start, _ in cell), tuple(stop for _, stop in cell)) for cell in cells]


@st.composite
def models(draw):
    return {f"t{index}": shape for index, shape in enumerate(draw(st.lists(shapes, min_size=1, max_size=4)))}


def parts_of(model):
    return st.lists(
        st.sampled_from(sorted(model)).flatmap(lambda name: st.builds(Part, st.just(name), boxes_in(model[name])))
    )


def counts(model, parts):
    """How many times the parts cover each element."""
    covered = {name: np.zeros(shape, int) for name, shape in model.items()}
    for part in parts:
        covered[part.name][part.box.within(Box.whole(model[part.name]))] += 1
    return np.concatenate([count.ravel() for count in covered.values()])


@st.composite
def holdings_of(draw, model):
    held = [[] for _ in range(draw(st.integers(1, 4)))]
    for name, shape in model.items():
        itemsize = draw(st.sampled_from([4, SMALL_BYTES // 2]))  # large elements make a few of them worth cutting
        for _ in range(draw(st.integers(1, 2))):  # a second grid is a replica, sharded in another way
            for box in draw(grids_of(shape)):
                for rank in draw(st.sets(st.integers(0, len(held) - 1), min_size=1)):
                    held[rank].append(Held(name, box, shape, "any", itemsize))
    return held


def whole(model):
    return [Part(name, Box.whole(shape)) for name, shape in model.items()]


def held_whole(model):
    return [Held(name, Box.whole(shape), shape, "bfloat16", 2) for name, shape in model.items()]


def nbytes(parts):
    return sum(2 * part.box.numel for part in parts)


@given(st.data(), models())
def test_every_needed_element_comes_once_from_a_rank_that_holds_it(data, model):
    held = data.draw(holdings_of(model))
    needed = data.draw(parts_of(model))

    wanted = plan(held, needed)

    assert (counts(model, itertools.chain(*wanted)) == (counts(model, needed) > 0)).all()
    for parts, entries in zip(wanted, held, strict=True):
        assert not counts(model, parts)[counts(model, entries) == 0].any()


@given(st.data(), models())
def test_an_element_has_the_same_sender_whatever_a_receiver_needs(data, model):
    held, needed = data.draw(holdings_of(model)), data.draw(parts_of(model))

    for some, everything in zip(plan(held, needed), plan(held, whole(model)), strict=True):
        assert (counts(model, some) <= counts(model, everything)).all()


@given(large_models, st.integers(2, 9))
def test_no_holder_of_a_replicated_model_sends_much_more_than_the_mean(model, ranks):
    loads = [nbytes(parts) for parts in plan([held_whole(model)] * ranks, whole(model))]

    mean = nbytes(whole(model)) / ranks
    assert max(loads) <= mean + max(mean / 8, SMALL_BYTES)


@given(large_models, st.integers(1, 9))
def test_small_tensors_stay_whole_and_large_ones_leave_no_slivers(model, ranks):
    for part in itertools.chain(*plan([held_whole(model)] * ranks, whole(model))):
        if part not in whole(model):
            assert ranks > 1 and nbytes(whole({part.name: model[part.name]})) > SMALL_BYTES
            assert nbytes([part]) >= SMALL_BYTES / 3


def test_replicated_tensors_go_to_the_ranks_that_have_least_of_their_own_to_send():
    shared, own = {"embedding": (4096, 4096)}, {"expert": (4096, 4096)}
    held = [held_whole(shared | own), held_whole(shared)]
    assert [{part.name for part in parts} for parts in plan(held, whole(shared | own))] == [{"expert"}, {"embedding"}]


def test_replicated_tensors_are_spread_over_their_holders():
    entries = [Held(f"t{index}", Box.whole([10]), (10,), "float32", 4) for index in range(12)]
    assert [len(parts) for parts in plan([entries] * 3, [Part(e.name, e.box) for e in entries])] == [4, 4, 4]


def test_a_box_that_no_rank_holds_is_named():
    with pytest.raises(RefitError, match=r"w\[2:4, 0:3\]"):
        plan([[Held("w", Box((0, 0), (2, 3)), (4, 3), "float32", 4)]], [Part("w", Box.whole([4, 3]))])


@given(st.data(), models(), st.integers(1, 600))
def test_buckets_hold_each_element_once_and_give_each_receiver_only_its_own(data, model, bucket_bytes):
    itemsizes = {name: data.draw(st.sampled_from([1, 2, 4, 8])) for name in model}
    held = [Held(name, Box.whole(shape), shape, "any", itemsizes[name]) for name, shape in model.items()]
    wants = data.draw(st.lists(parts_of(model), max_size=3))

    layout = lay_out(held, wants, bucket_bytes, start=32)

    assert (counts(model, [piece for bucket in layout.buckets for piece in bucket.pieces]) == 1).all()
    end = 32
    for bucket in layout.buckets:
        assert bucket.offset >= end and bucket.nbytes <= max(bucket_bytes, ALIGNMENT)
        for piece in bucket.pieces:
            start = bucket.offset + piece.offset
            assert start >= end and start % ALIGNMENT == 0
            end = start + piece.box.numel * itemsizes[piece.name]
        assert end <= bucket.offset + bucket.nbytes <= layout.nbytes
    for index, parts in enumerate(wants):
        mine = [bucket for bucket, audience in zip(layout.buckets, layout.audiences, strict=True) if index in audience]
        assert (
            counts(model, [piece for bucket in mine for piece in bucket.pieces]) == (counts(model, parts) > 0)
        ).all()

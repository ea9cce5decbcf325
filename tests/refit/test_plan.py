import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pitstop.refit import RefitError
from pitstop.refit.boxes import Box, Held, Part
from pitstop.refit.buckets import ALIGNMENT, lay_out
from pitstop.refit.plan import plan

shapes = st.lists(st.integers(1, 7), max_size=3).map(tuple)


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


@given(st.data(), models(), st.integers(1, 4))
def test_every_needed_element_comes_once_from_a_rank_that_holds_it(data, model, ranks):
    held = [[] for _ in range(ranks)]
    for name, shape in model.items():
        for _ in range(data.draw(st.integers(1, 2))):  # a second grid is a replica, sharded in another way
            for box in data.draw(grids_of(shape)):
                held[data.draw(st.integers(0, ranks - 1))].append(Held(name, box, shape, "float32", 4))
    needed = data.draw(parts_of(model))

    wanted = plan(held, needed)

    assert (counts(model, itertools.chain(*wanted)) == (counts(model, needed) > 0)).all()
    for parts, entries in zip(wanted, held, strict=True):
        assert not counts(model, parts)[counts(model, entries) == 0].any()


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

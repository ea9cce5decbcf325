import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pitstop import codec
from pitstop.ragged import Ragged
from pitstop.trajectory import Example, Sample, TokenSpan, Trajectory
from tests.support.masks import sets_of

IDS = st.integers(0, 2**31 - 1)
TURN = st.tuples(st.lists(IDS, max_size=4), st.lists(st.tuples(IDS, st.sampled_from([-1, 0, 2**41])), min_size=1))


@given(st.lists(TURN, min_size=1, max_size=4))
def test_turns_add_up_to_one_context_with_a_version_and_extras_for_each_token(turns):
    """An engine's extras for the whole context hold the turn that first read each token."""
    trajectory, tokens, mask, versions, read_in = None, [], [], [], []
    for turn, (unsampled, sampled) in enumerate(turns):
        unsampled = unsampled if turn else [1, *unsampled]
        ids, its_versions = map(list, zip(*sampled, strict=True))
        tokens, versions = tokens + unsampled + ids, versions + its_versions
        mask += [False] * len(unsampled) + [True] * len(ids)
        read_in += [turn] * (len(tokens) - 1 - len(read_in))
        plain = Sample.of(ids, [-(token % 8) for token in ids], its_versions)
        extras = {"of_tokens": np.full(len(tokens), turn), "of_sampled": np.array(ids)}
        sample = Sample(plain.tokens, plain.logprobs, plain.spans, extras=extras)
        trajectory = trajectory.extended(unsampled, sample) if turn else Trajectory.of(unsampled, sample)
    assert (trajectory.tokens.tolist(), trajectory.mask.tolist(), trajectory.versions.tolist()) == (
        tokens,
        mask,
        versions,
    )
    assert np.array_equal(trajectory.logprobs, -(trajectory.sampled_tokens % 8))
    assert np.array_equal(trajectory.extras["of_sampled"], trajectory.sampled_tokens)
    assert trajectory.extras["of_tokens"][:-1].tolist() == read_in


@given(st.lists(st.tuples(st.lists(st.lists(IDS, min_size=1), min_size=1), st.integers(1, 5)), min_size=1, max_size=4))
def test_a_sampling_mask_follows_its_tokens_through_a_stop_string_later_turns_and_the_wire(turns):
    trajectory = None
    for sets, length in turns:
        plain = Sample.of([ids[0] for ids in sets], [0] * len(sets), [0] * len(sets))
        sample = plain.with_mask(Ragged.of(sets)).stopped_after(min(length, len(sets)))
        trajectory = trajectory.extended([7], sample) if trajectory else Trajectory.of([1], sample)
    received = codec.decode(codec.encode(trajectory), Trajectory)
    assert sets_of(received) == [ids for sets, length in turns for ids in sets[:length]]


def test_a_version_is_kept_once_for_each_run_of_tokens():
    assert Sample.of([9] * 5, [0] * 5, [3, 3, 4, 4, 4]).spans == [TokenSpan(0, 2, 3), TokenSpan(2, 5, 4)]


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: Sample([1, 2], [0], [TokenSpan(0, 2, 0)]), "logprobs has the shape"),
        (lambda: Sample.of([1, 2], [0, 0], [0, 0]).with_mask(Ragged([1, 2], [2])), "a row for each of 2 tokens"),
        (lambda: Ragged([1, 2], [3, -1]), "must add up"),
        (lambda: Sample([1, 2], [0, 0], [TokenSpan(0, 1, 0)]), "must cover its 2 tokens"),
        (lambda: Sample.of([2**31], [0], [0]), "token 2147483648 is outside"),
        (lambda: Sample.of([1.5], [0], [0]), "must be a list of integers"),
        (lambda: Trajectory([1, 2], [TokenSpan(0, 2, 0)], [0, 0]), "between tokens 1 and 2"),
        (lambda: Trajectory([1, 2, 3], [TokenSpan(1, 3, 0), TokenSpan(2, 3, 0)], [0] * 3), "between tokens 3 and 3"),
        (lambda: Trajectory([1, 2, 3], [TokenSpan(2, 3, 0)], [0], {"experts": np.ones(2)}), "'experts' has the shape"),
        (
            lambda: Example([Trajectory([1, 2], [TokenSpan(1, 2, 0)], [0])], advantages=[1, 2]),
            "advantages has the shape",
        ),
    ],
)
def test_arrays_that_do_not_line_up_are_refused(make, cause):
    with pytest.raises(ValueError, match=cause):
        make()


def test_each_segment_gets_its_part_of_an_examples_arrays():
    segments = [Trajectory.of([1], Sample.of([2] * count, [0] * count, [0] * count)) for count in (1, 2)]
    example = Example(segments, 0.5, 3.0, old=[1, 2, 3], log_ratio=0.25, latest=[0, 0, 0])
    parts = [(e.segments, e.weight, e.advantages, e.old.tolist(), e.log_ratio, e.latest) for e in example.by_segment()]
    assert parts == [(segments[:1], 0.5, 3.0, [1], 0.25, None), (segments[1:], 0.5, 3.0, [2, 3], 0.25, None)]
    assert example.is_finite and not Example(segments, reference=[0, math.inf, 0]).is_finite

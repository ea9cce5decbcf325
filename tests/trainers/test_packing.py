from hypothesis import given
from hypothesis import strategies as st

from pitstop.trainers.packing import computed_tokens, pack

SEQUENCES = st.lists(st.lists(st.sampled_from([1, 255, 256]), min_size=2, max_size=12), max_size=24)
RANKS, BUDGETS = st.integers(1, 5), st.integers(1, 60)


def computed(sequences, indices, packing="shared"):
    inputs = [tuple(sequences[index][:-1]) for index in indices]
    if packing == "packed":
        return sum(map(len, inputs))
    if packing == "shared":
        return len({tokens[:stop] for tokens in inputs for stop in range(1, len(tokens) + 1)})
    return len(inputs) * max(map(len, inputs), default=0)


def groups(count, samples, prompt, completion):
    """Each computes `prompt + samples * completion` tokens."""
    return [[group] * prompt + [100 + sample] * (completion + 1) for group in range(count) for sample in range(samples)]


def sizes(sequences, ranks, budget):
    return [[computed(sequences, each) for each in share] for share in pack(sequences, ranks, budget, "shared")]


@given(SEQUENCES, RANKS, BUDGETS, st.sampled_from(["packed", "shared", "padded"]))
def test_each_sequence_goes_once_within_the_budget_and_ranks_stay_in_step(sequences, ranks, budget, packing):
    shares = pack(sequences, ranks, budget, packing)
    micro_batches = [indices for share in shares for indices in share]
    assert len(shares) == ranks and {len(share) for share in shares} == {max(1, len(shares[0]))}
    assert sorted(index for indices in micro_batches for index in indices) == list(range(len(sequences)))
    assert all(len(indices) == 1 or computed(sequences, indices, packing) <= budget for indices in micro_batches)
    for indices in micro_batches:
        assert computed_tokens([sequences[index] for index in indices], packing) == computed(
            sequences, indices, packing
        )


@given(SEQUENCES, RANKS, BUDGETS)
def test_ranks_differ_by_no_more_than_one_micro_batch(sequences, ranks, budget):
    shares = sizes(sequences, ranks, budget)
    assert max(map(sum, shares)) - min(map(sum, shares)) <= max(map(max, shares))


@given(st.integers(1, 6), st.integers(1, 5), st.integers(1, 9), st.integers(1, 5), st.integers(0, 60), st.randoms())
def test_a_prompt_is_computed_once_if_its_group_fits(count, samples, prompt, completion, spare, random):
    sequences, group = groups(count, samples, prompt, completion), prompt + samples * completion
    random.shuffle(sequences)
    assert sum(sizes(sequences, 1, group + spare)[0]) == count * group


def test_a_group_over_the_budget_computes_its_prompt_once_for_each_part():
    assert sizes(groups(1, 8, 50, 10), 1, 90) == [[90, 90]]


def test_a_batch_that_one_rank_could_take_is_still_shared_out():
    assert sizes(groups(4, 8, 50, 10), 2, 10_000) == [[260], [260]]
    assert sizes(groups(1, 8, 50, 10), 4, 10_000) == [[70]] * 4

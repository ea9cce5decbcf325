import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from pitstop.trainers.micro_batch import MicroBatch
from pitstop.trajectory import TokenSpan, Trajectory


@st.composite
def trajectories(draw):
    """An extra's row says which token it belongs to, and where in its trajectory that is."""
    tokens = np.array(draw(st.lists(st.integers(1, 2), min_size=2, max_size=7)))
    places = sorted(draw(st.sets(st.integers(1, len(tokens) - 1), min_size=1)))
    rows = np.stack([tokens, np.arange(len(tokens))], axis=1).astype(np.uint16)
    return Trajectory(tokens, [TokenSpan(at, at + 1, 0) for at in places], [], {"all": rows, "sampled": rows[places]})


@pytest.mark.parametrize("packing", ["packed", "shared", "padded"])
@given(st.lists(trajectories(), min_size=1, max_size=5))
def test_extras_line_up_with_the_inputs_and_the_targets(packing, some):
    batch = MicroBatch.of(some, torch.device("cpu"), packing)
    of_inputs, of_targets = batch.extras["all"].long(), batch.extras["sampled"].long()
    assert batch.targets.tolist() == [token for each in some for token in each.sampled_tokens]
    assert torch.equal(of_inputs[..., 0], batch.inputs) and torch.equal(of_targets[:, 0], batch.targets)
    assert torch.equal(of_inputs.flatten(0, 1)[batch.predictors, 1] + 1, of_targets[:, 1])

"""What a trainer's ranks can still save after a call has failed."""

import math

import pytest
import torch

from pitstop.errors import WorkerError
from pitstop.messages import LossSpec
from pitstop.trajectory import Example, Sample, Trajectory
from tests.support.cluster import Cluster, config_for
from tests.support.models import VOCABULARY
from tests.support.tensors import assert_same_bits
from tests.trainers.test_checkpoints import LR, examples_of, outputs, train

pytestmark = pytest.mark.slow
POLICY = ["policy"]
LOSS = """
def picky(logprobs, advantages):
    assert len(logprobs) > 1
    return -advantages * logprobs
"""


def one_token_after(prompt):
    return Example([Trajectory.of(prompt, Sample.of([1], [0.0], [0]))], 1.0, 1.0, returns=[0.0])


@pytest.mark.parametrize("count", [1, 2])
def test_a_checkpoint_after_a_failed_pass_is_that_of_the_last_update_or_is_refused(count, model_folder, tmp_path):
    (tmp_path / "mine.py").write_text(LOSS)
    picky = LossSpec(f"{tmp_path}/mine.py:picky")
    config = config_for(model_folder(), dtype="bfloat16", trainer={"ranks": count}, cluster={"patience_s": 10})
    with Cluster(tmp_path) as cluster:
        run, ranks = cluster.run, cluster.run(cluster.trainer(config))

        def state_in(folder):
            run(ranks.checkpoint(tmp_path / folder))
            run(ranks.checkpointed())
            return [file.read_bytes() for file in sorted((tmp_path / folder).glob("trainer/*.distcp"))]

        run(train(ranks, 1, roles=POLICY))
        before, expected = state_in("before"), run(outputs(ranks, POLICY))
        with pytest.raises(WorkerError, match=r"the loss mine\.py:picky raised"):  # on one rank
            run(ranks.forward_backward([*examples_of(2), one_token_after([2])], picky))
        assert state_in("after-the-loss") == before
        assert math.isnan(run(ranks.optim_step(LR)))
        assert_same_bits(run(outputs(ranks, POLICY)), expected)

        run(ranks.forward_backward(examples_of(2), picky))
        run(ranks.optim_step(1e60))
        assert torch.isnan(run(outputs(ranks, POLICY))["policy"]).all()
        run(ranks.restore(tmp_path / "before"))

        with pytest.raises(WorkerError, match="IndexError"):  # halfway through a pass, as when memory runs out
            run(ranks.forward_backward([one_token_after([VOCABULARY])], picky))
        if count == 1:
            assert state_in("after-the-pass") == before
        else:
            with pytest.raises(WorkerError, match="a rank is still inside an earlier call"):
                state_in("after-the-pass")

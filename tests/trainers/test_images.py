import functools
import sys

import numpy as np
import pytest
import torch

from pitstop import codec
from pitstop.messages import LossSpec
from pitstop.models.vision import FAMILIES
from pitstop.trainers.client import _messages
from pitstop.trainers.fsdp.images import ImageReader
from pitstop.trainers.fsdp.policy import Critic, Policy
from pitstop.trainers.fsdp.prefix_sharing import share_prefixes
from pitstop.trainers.messages import Enqueue
from pitstop.trainers.micro_batch import MicroBatch
from pitstop.trainers.packing import computed_tokens
from pitstop.trainers.worker import _Call
from pitstop.trajectory import Example
from tests.support.cluster import Cluster, config_for
from tests.support.models import load
from tests.support.ranks import run_cases
from tests.support.vision import picture, plain_logprobs, trajectories_in

CPU = torch.device("cpu")
IN_CI = ("qwen3_vl", "qwen3_5", "gemma3", "idefics3")
EVERY_FAMILY = [pytest.param(family, marks=() if family in IN_CI else pytest.mark.all) for family in FAMILIES]


def with_gradients(model, outputs):
    weights = torch.linspace(-1, 2, len(outputs), device=outputs.device)
    found = torch.autograd.grad(outputs, list(model.parameters()), weights, materialize_grads=True)
    return {"logprobs": outputs} | dict(zip(dict(model.named_parameters()), found, strict=True))


@pytest.mark.parametrize("family", EVERY_FAMILY)
def test_logprobs_and_gradients_are_those_of_plain_transformers_however_they_are_packed(family, model_folder):
    model, trajectories = load(folder := model_folder(family)), trajectories_in(model_folder(family))
    plain = [plain_logprobs(model, folder, each.tokens, each.images, 0.6)[each.mask[1:]] for each in trajectories]
    expected, policy = with_gradients(model, torch.cat(plain)), Policy(model, images=ImageReader(model, folder))
    for packing in ("padded", "packed", "shared"):
        assert packing != "packed" or share_prefixes(model)
        actual = with_gradients(model, policy(MicroBatch.of(trajectories, CPU, packing, 0.6)))
        torch.testing.assert_close(actual["logprobs"], expected["logprobs"], atol=1e-4, rtol=0)
        torch.testing.assert_close(actual, expected, atol=1e-3, rtol=1e-3)


def test_only_the_same_image_shares_a_prefix_and_it_is_encoded_once(model_folder):
    model, passes = load(folder := model_folder("qwen3_vl")), []
    first, same, other = trajectories_in(folder)[:3]
    assert (first.tokens == other.tokens).all()
    tokens = functools.partial(computed_tokens, packing="shared")
    assert tokens([first.keys, same.keys]) < len(first.tokens) + same.sampled_count
    assert tokens([first.keys, other.keys]) == 2 * (len(first.tokens) - 1) - first.images[0].start
    model.model.visual.register_forward_pre_hook(lambda *_: passes.append(1))
    Policy(model, images=ImageReader(model, folder))(MicroBatch.of([first, same, other], CPU, "padded"))
    assert len(passes) == 2


def test_a_value_model_sees_the_image(model_folder):
    model = load(folder := model_folder("gemma3"))
    critic, (first, _, other, *_) = Critic(model, ImageReader(model, folder)), trajectories_in(folder)
    torch.nn.init.normal_(critic.head)
    ones, others = critic(MicroBatch.of([first, other], CPU, "padded")).chunk(2)
    assert (ones - others).abs().min() > 1e-3


def test_an_image_travels_to_a_rank_once_in_a_call(model_folder):
    trajectories, call = trajectories_in(model_folder("idefics3")), _Call(0)
    [message] = _messages(0, [Example([each]) for each in trajectories], [[0, 1], [2, 3, 4, 5]])
    assert message.count(trajectories[0].images[0].data) == 1
    call.add(codec.decode(message, Enqueue).micro_batches)
    arrived = [example.segments[0].images for examples in call.micro_batches for example in examples]
    assert arrived == [each.images for each in trajectories]


def test_the_keys_of_images_are_not_tokens():
    keys = np.array([picture(seed, (8, 8)).key for seed in range(50)])
    assert len(set(keys)) == 50
    assert (keys < 0).all() and (keys.astype(np.int32) < 0).all()


@pytest.mark.slow
@pytest.mark.all
def test_a_run_on_text_resumes_from_a_checkpoint_that_has_a_state_for_the_tower(model_folder, tmp_path):
    with Cluster(tmp_path) as cluster:
        seeing, of_text = (
            cluster.run(cluster.trainer(config_for(model_folder("gemma3"), data={"train": "unused", "images": images})))
            for images in (True, False)
        )
        examples = [Example(trajectories_in(model_folder("gemma3"))[-1:], advantages=1.0)]
        cluster.run(seeing.forward_backward(examples, LossSpec()))
        for call in (seeing.optim_step(1e-2), seeing.checkpoint(tmp_path / "step"), seeing.checkpointed()):
            cluster.run(call)
        cluster.run(of_text.restore(tmp_path / "step"))
        np.testing.assert_allclose(*(cluster.run(each.forward(examples)) for each in (seeing, of_text)), atol=1e-5)


HALF = {"dtype": "bfloat16"}
ON_TWO_RANKS = {
    "cpu": [("qwen3_vl", {"recompute": 1.0}), ("gemma3", {"cp": 2})],
    "more": [
        ("qwen3_5_moe", {"cp": 2, "ep": 2}),
        ("idefics3", {"freeze_tower": True}),
        ("qwen3_vl", {"lora_rank": 2}),
        ("qwen3_5", {"role": "value"}),
    ],
    "cuda": [
        ("qwen3_vl", HALF | {"cp": 2}),
        ("gemma3", HALF),
        ("qwen3_5", {"role": "value"}),
        ("gemma3", HALF | {"compile": True, "micro_batch_tokens": 40, "recompute": 0.5}),
    ],
}


@pytest.mark.slow
@pytest.mark.parametrize(
    "which", ["cpu", pytest.param("more", marks=pytest.mark.all), pytest.param("cuda", marks=pytest.mark.gpu)]
)
def test_ranks_with_and_without_images_give_one_gradient(which, tmp_path, model_folder):
    cases = {
        f"{number}-{family}": {"model": model_folder(family)} | settings
        for number, (family, settings) in enumerate(ON_TWO_RANKS[which])
    }
    device = "cuda" if which == "cuda" else "cpu"
    failures = run_cases(sys.executable, "tests.trainers.image_checks", 2, device, cases, tmp_path)
    if problem := next(filter(None, failures.values()), None):
        pytest.fail(problem, pytrace=False)

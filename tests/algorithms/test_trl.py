"""Advantages, losses and gradients against TRL's own trainers, on a batch that TRL samples and scores."""

import datasets
import pytest
import torch
import trl
from trl.rewards import get_soft_overlong_punishment

from tests.algorithms.batches import examples_for, policy_loss, scored
from tests.support.cluster import config_for
from tests.support.models import logprobs_of

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")
PROMPTS, SAMPLES, LIMIT, KL = ["one", "three"], 4, 10, 0.1
GRPO = {"loss_type": "grpo"}
CASES = [
    ("grpo", {"kl": KL}, GRPO | {"beta": KL, "use_bias_correction_kl": False}),
    ("grpo", {"average": "tokens"}, {}),
    ("dr_grpo", {}, {"loss_type": "dr_grpo", "scale_rewards": "none"}),
    ("dapo", {"overlong_tokens": 4}, {"loss_type": "dapo", "epsilon_high": 0.28}),
    ("gspo", {}, GRPO | {"importance_sampling_level": "sequence", "epsilon": 3e-4, "epsilon_high": 4e-4}),
    ("cispo", {}, {"loss_type": "cispo", "epsilon_high": 5.0}),
    ("rloo", {"kl": KL}, {"beta": KL}),
]


def reward(completion_ids, **_):
    return [sum(ids) % 5 / 2 for ids in completion_ids]


def disturb(model, scale):
    for parameter in model.parameters():
        parameter.data += scale * torch.randn_like(parameter)


@pytest.mark.parametrize(("name", "ours", "theirs"), CASES)
def test_a_batch_has_trls_advantages_and_gradient(name, ours, theirs, model_folder, tmp_path):
    settings, trainer_class = (trl.RLOOConfig, trl.RLOOTrainer) if name == "rloo" else (trl.GRPOConfig, trl.GRPOTrainer)
    trainer = trainer_class(
        model_folder(),
        [reward, *[get_soft_overlong_punishment(LIMIT, 4)] * (name == "dapo")],
        settings(
            tmp_path,
            **{"use_cpu": True, "bf16": False, "activation_checkpointing": False, "report_to": "none"},
            **{"per_device_train_batch_size": 8, "num_generations": SAMPLES, "num_iterations": 2},
            max_completion_length=LIMIT,
            generation_kwargs={"sequence_bias": [[[258], 4.0]]},  # so that lengths differ
            **theirs,
        ),
        train_dataset=datasets.Dataset.from_dict({"prompt": PROMPTS}),
    )
    model, trainer.current_gradient_accumulation_steps = trainer.model.train(), 1
    disturb(model, 0.01)  # away from the reference
    batch = trainer._generate_and_score_completions([{"prompt": text} for text in PROMPTS for _ in range(SAMPLES)])
    prompts, completions = (
        [ids[mask.bool()].tolist() for ids, mask in zip(batch[f"{part}_ids"], batch[f"{part}_mask"], strict=True)]
        for part in ("prompt", "completion")
    )
    assert len(set(map(len, completions))) > 2

    def logprobs(of):
        return [logprobs_of(of, *pair) for pair in zip(prompts, completions, strict=True)]

    old, reference = ([row.tolist() for row in logprobs(each)] for each in (model, trainer.ref_model or model))
    outcomes = list(map(scored, reward(completions), map(len, completions), old, reference))
    config = config_for("m", rollout={"max_tokens": LIMIT}, algorithm={"name": name} | ours)
    examples = examples_for(config, [outcomes[:SAMPLES], outcomes[SAMPLES:]], old)
    assert [example.advantages for example in examples] == pytest.approx(batch["advantages"].tolist(), abs=1e-4)

    disturb(model, 0.005)  # far enough for some ratios to be clipped
    actual, expected = policy_loss(config, examples, logprobs(model)), trainer._compute_loss(model, batch)
    if name != "rloo":  # where each token repeats its sequence's loss, and only the gradient is the same
        torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)
    gradients = [torch.autograd.grad(loss, list(model.parameters())) for loss in (actual, expected)]
    assert gradients[1][0].norm() > 0.01
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-3)

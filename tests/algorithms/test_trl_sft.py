"""The tokens, the loss and the gradient of supervised fine-tuning against TRL's SFTTrainer, from the same rows."""

import pytest
import torch

from pitstop.config.load import load_config
from pitstop.models.huggingface import inspect_model
from pitstop.rollout.demonstrations import Demonstrations
from pitstop.tasks.data.dataset import read_tasks
from tests.algorithms.batches import examples_for, policy_loss
from tests.support.demonstrations import LAYOUTS, trl_trainer, write_project
from tests.support.models import logprobs_of

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_batch_has_trls_tokens_loss_and_gradient(layout, model_folder, tmp_path):
    project = write_project(tmp_path, model_folder(), layout)
    trainer, config = trl_trainer(project, layout), load_config(project / "run.toml")
    model, batch = trainer.model.train(), trainer.data_collator(list(trainer.train_dataset))

    demonstrations = Demonstrations(config, inspect_model(config.model))
    episodes = map(demonstrations.episode, read_tasks(config.data.train, config.data, supervised=True))
    examples = examples_for(config, [[episode.example()] for episode in episodes])
    logprobs = []
    for row, example in enumerate(examples):
        [segment], labels = example.segments, batch["labels"][row]
        assert segment.tokens.tolist() == batch["input_ids"][row][batch["attention_mask"][row].bool()].tolist()
        assert segment.mask.nonzero()[0].tolist() == (labels != -100).nonzero()[:, 0].tolist()
        logprobs.append(logprobs_of(model, segment.tokens[:1], segment.tokens[1:])[segment.mask[1:]])

    actual, expected = policy_loss(config, examples, logprobs), trainer.compute_loss(model, batch)
    torch.testing.assert_close(actual, expected, atol=1e-5, rtol=1e-5)
    gradients = [torch.autograd.grad(loss, list(model.parameters())) for loss in (actual, expected)]
    assert gradients[1][0].norm() > 0.1
    torch.testing.assert_close(*gradients, atol=1e-5, rtol=1e-4)

"""How much of a LoRA run's update the served and the saved model hold in bfloat16, beside the usual ways to hold it.

    python -m benchmarks.lora_update [--lr 1e-6] [--steps 20] [--hidden 512] [--layers 4] [--sequences 512]

The real trainer takes the steps on a random model, publishes to the built-in engine's model, and saves. The update is
the float32 adapter's, and each model's change is compared with it in three places: the weights, the outputs of the
adapted layers for equal inputs, and the logprobs. `held` is the change projected on the update. `error` is the norm of
their difference over the update's. The logprobs are noisy in bfloat16, so their share comes with its standard error.
"""

import argparse
import functools
import tempfile
from pathlib import Path
from typing import NamedTuple

import peft
import torch
import torch.distributed as dist
import transformers

from pitstop.engines.builtin.lora import adapt
from pitstop.messages import TrainerSpec
from pitstop.refit import Publisher, Receiver
from pitstop.trainers.fsdp.adapter import Fsdp
from pitstop.trainers.fsdp.learner import FsdpLearner
from tests.support.cluster import config_for
from tests.support.examples import accumulate_share, examples_from
from tests.support.models import VOCABULARY, random_model

LENGTH, PROMPT, SAMPLES = 64, 2, 4


class Share(NamedTuple):
    """Compares a change with the update that it should be."""

    held: float
    error: float
    spread: float  # the standard error of `held`

    @classmethod
    def of(cls, changes, updates):
        """Takes the two as tensors in turn, so that neither need be in memory whole."""
        along = squared = wrong = count = 0
        for change, update in zip(changes, updates, strict=True):
            change, update = change.double(), update.double()
            along, squared = along + (change * update).sum().item(), squared + update.square().sum().item()
            wrong, count = wrong + (change - update).square().sum().item(), count + update.numel()
        held, error = along / squared, (wrong / squared) ** 0.5
        return cls(held, error, (max(0.0, error**2 - (1 - held) ** 2) / count) ** 0.5)


def write_model(folder, hidden, layers):
    sizes = {"hidden_size": hidden, "intermediate_size": 3 * hidden, "head_dim": hidden // 4}
    random_model("qwen3", num_hidden_layers=layers, initializer_range=0.02, **sizes).bfloat16().save_pretrained(folder)


def load(folder, dtype="auto"):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype).requires_grad_(False)


def train(base, saved, lr, steps, tokens):
    """Trains on a few of the sequences in each step. Returns the engine's model, and the adapted layers."""
    config = config_for(str(base), dtype="bfloat16", trainer={"lora_rank": 16}, refit={"lora": "adapter"})
    spec = TrainerSpec(config=config, model=config.model, rank=0, gpu=None, rendezvous="", host="")
    learner, device = FsdpLearner(spec, torch.device("cpu")), torch.device("cpu")
    for step in range(steps):
        rows = tokens.roll(-step * SAMPLES, 0)[:SAMPLES].tolist()
        logprobs = [-torch.tensor(VOCABULARY).log().item()] * (tokens.shape[1] - PROMPT)
        episodes = [(row[:PROMPT], row[PROMPT:], logprobs, (-1.0) ** index) for index, row in enumerate(rows)]
        accumulate_share(learner, examples_from(episodes), 0, 1, tokens.numel(), device)
        learner.optim_step(lr)
    learner.save(str(saved))
    served = load(base)
    adapter = adapt(served, described := Fsdp.adapter_of(config.trainer, served.config))
    with (
        Publisher(learner.weights, dtype=torch.bfloat16) as publisher,
        Receiver(adapter, publisher.address) as receiver,
    ):
        receiver.stage(publisher.publish())
        receiver.commit()
    return served, list(described.layers)


@torch.no_grad()
def logprobs_of(model, tokens):
    parts = (
        model(rows).logits[:, :-1].float().log_softmax(-1).gather(-1, rows[:, 1:, None]) for rows in tokens.split(32)
    )
    return torch.cat(list(parts))


def weight_of(layer):
    """Returns what a layer multiplies by, in float64, whichever way it holds an adapter."""
    weight = layer.weight.double()
    if isinstance(layer, peft.tuners.lora.Linear):
        return weight + layer.get_delta_weight("default").double()
    if hasattr(layer, "lora_up"):
        return weight + layer.lora_scale * layer.lora_up.double() @ layer.lora_down.double()
    return weight


class Trained:
    """Trains a model, and compares others with its update. It needs a process group of one rank."""

    def __init__(self, folder, lr, steps, hidden, layers, tokens):
        self._base, self._saved, self._tokens = folder / "base", folder / "saved", tokens
        write_model(self._base, hidden, layers)
        self.served, self._layers = train(self._base, self._saved, lr, steps, tokens)
        self.saved, self._start, self._exact = load(self._saved), load(self._base), self.in_peft("float32")
        self._updates = [layer.get_delta_weight("default") for layer in self._adapted(self._exact.get_base_model())]

    def in_peft(self, dtype="auto"):
        return peft.PeftModel.from_pretrained(load(self._base, dtype), self._saved / "adapter")

    def in_weights(self, model):
        pairs = zip(self._adapted(model), self._adapted(self._start), strict=True)
        return Share.of((weight_of(layer) - first.weight for layer, first in pairs), self._updates)

    def in_outputs(self, model, rows=1024):
        inputs = [torch.randn(rows, update.shape[1]).bfloat16() for update in self._updates]
        layers = zip(self._adapted(model), self._adapted(self._start), inputs, strict=True)
        changes = (layer(given).float() - first(given) for layer, first, given in layers)
        return Share.of(changes, (x.float() @ update.T for x, update in zip(inputs, self._updates, strict=True)))

    def in_logprobs(self, model):
        before, update = self._logprobs
        return Share.of([logprobs_of(model, self._tokens) - before], [update])

    @functools.cached_property
    def _logprobs(self):
        models = self._start, load(self._base, "float32"), self._exact
        before, exactly, after = (logprobs_of(model, self._tokens) for model in models)
        return before, after - exactly

    def _adapted(self, model):
        return [model.get_submodule(name) for name in self._layers]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--lr", type=float, default=1e-6)
    for name, default in {"steps": 20, "hidden": 512, "layers": 4, "sequences": 512}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        dist.init_process_group("gloo", f"file://{folder}/rendezvous", rank=0, world_size=1)
        tokens = torch.randint(VOCABULARY, (given.sequences, LENGTH), generator=torch.Generator().manual_seed(0))
        trained = Trained(Path(folder), given.lr, given.steps, given.hidden, given.layers, tokens)
        for label, model in {
            "served": trained.served,
            "saved": trained.saved,
            "peft's adapter, which is added after rounding": trained.in_peft().get_base_model(),
            "peft's merge, which rounds to the nearest": trained.in_peft().merge_and_unload(),
        }.items():
            print(label)
            for place in ("weights", "outputs", "logprobs"):
                share = getattr(trained, f"in_{place}")(model)
                print(f"  {place}: held {share.held:.1%} ± {share.spread:.1%}, error {share.error:.3f}", flush=True)
        dist.destroy_process_group()


if __name__ == "__main__":
    main()

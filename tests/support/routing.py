"""Shows which experts plain transformers uses, and what it computes with given ones."""

from contextlib import ExitStack, contextmanager

import numpy as np
import torch
from msgspec.structs import replace

from pitstop.trajectory import ROUTED_EXPERTS
from tests.support.examples import TEMPERATURE, episodes, examples_from


@contextmanager
def experts_used(model):
    """Gives a list, which gets each pass's sorted experts as [tokens, layers, ids]. Dense layers have zeros."""
    layers, passes = model.get_decoder().layers, []

    def note(index, ids):
        if index == routed[0][0]:
            passes.append(np.zeros((len(ids), len(layers), ids.shape[-1]), np.uint8))
        passes[-1][:, index] = ids.sort().values.cpu().numpy()

    routed = [
        (n, each.experts) for n, layer in enumerate(layers) for each in layer.modules() if hasattr(each, "experts")
    ]
    with ExitStack() as hooks:
        for index, experts in routed:
            hooks.enter_context(experts.register_forward_pre_hook(lambda _, given, n=index: note(n, given[1])))
        yield passes


def routed_examples(config):
    """Returns examples with random experts of one group. Some that start alike are routed alike, and some are not."""
    examples = examples_from([(prompt, tokens, [0.0] * len(tokens), each) for prompt, tokens, each in episodes()])
    experts, groups = config.num_local_experts, getattr(config, "n_group", 1)
    for number, example in enumerate(examples):
        [segment], rows = example.segments, []
        for place in range(len(segment.tokens)):
            draws = np.random.default_rng([*segment.tokens[: place + 1], number if place > 2 * number else 0])
            first = draws.integers(groups, size=(config.num_hidden_layers, 1)) * (experts // groups)
            rows.append(
                first + draws.random((len(first), experts // groups)).argsort()[:, : config.num_experts_per_tok]
            )
        example.segments = [replace(segment, extras={ROUTED_EXPERTS: np.sort(rows).astype(np.uint8)})]
    return examples


def replayed_logprobs(model, segment):
    """The reference, for Qwen's routers and DeepSeek's: it weighs the given experts from the router's logits."""
    ids = torch.from_numpy(segment.extras[ROUTED_EXPERTS][:-1]).long().to(model.device)

    def weigh(router, logits, ids):
        scale = getattr(router, "routed_scaling_factor", None)
        weights = (logits.sigmoid() if scale else logits.softmax(-1)).gather(1, ids)
        return logits, (scale or 1) * weights / weights.sum(-1, keepdim=True), ids

    tokens = torch.from_numpy(segment.tokens).long().to(model.device)
    with ExitStack() as hooks:
        for layer, own in zip(model.get_decoder().layers, ids.unbind(1), strict=True):
            if gate := getattr(layer.mlp, "gate", None):
                hooks.enter_context(gate.register_forward_hook(lambda gate, _, out, own=own: weigh(gate, out[0], own)))
        logprobs = (model(tokens[None, :-1]).logits[0].float() / TEMPERATURE).log_softmax(-1)
    return logprobs.gather(1, tokens[1:, None])[segment.mask[1:], 0]


def replayed_backward(model, examples):
    """Leaves the examples' gradient in the model, and returns their logprobs."""
    logprobs = [replayed_logprobs(model, example.segments[0]) for example in examples]
    model.zero_grad()
    sum(-each.weight * each.advantages * own.sum() for each, own in zip(examples, logprobs, strict=True)).backward()
    return torch.cat(logprobs).detach().cpu().numpy()

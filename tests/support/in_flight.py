"""Refits an engine under load, and says what its requests must then have computed."""

import asyncio
import inspect
import itertools
import random

import numpy as np
import torch
import transformers

from pitstop.concurrency import first
from pitstop.messages import GenerateRequest, SamplingParams
from pitstop.trajectory import TokenSpan
from tests.support.rig import PROMPT, TEMPERATURE

_CACHE = "cache" if "cache" in inspect.signature(transformers.LlamaModel.forward).parameters else "past_key_values"


@torch.no_grad()
def kept_logprobs(models, prompt, sample, start=0, temperature=TEMPERATURE):
    """The reference: plain transformers, passing one cache from model to model. It begins at token `start`."""
    context, read, parts = torch.tensor([[*prompt, *sample.tokens]]), 0, []
    config = models[sample.spans[0].version].config
    cache = transformers.DynamicCache(config=config)
    recurrent = "conv" in (getattr(config, "layer_types", None) or ())  # it takes several tokens only at the start
    for span in (TokenSpan(max(a, start), b, version) for a, b, version in sample.spans if b > start):
        end, count = len(prompt) + span.stop - 1, span.stop - span.start
        for stop in range(read + 1, end + 1) if read and recurrent else [end]:
            output = models[span.version](context[:, read:stop], use_cache=True, **{_CACHE: cache})
            read = stop
            parts.append(output.logits[0, -count:])
    chosen = context[0, len(prompt) + start :, None]
    return (torch.cat(parts) / temperature).log_softmax(-1).gather(-1, chosen)[:, 0].numpy()


def restarts(models, prompt, sample, tolerance):
    """Returns the tokens at which the engine computed a sample's cache anew. Raises if nothing explains a token."""
    found = [0]
    while True:
        start = found[-1]
        gaps = np.abs(kept_logprobs(models, prompt, sample, start) - sample.logprobs[start:])
        if not (wrong := gaps > tolerance).any():
            return found[1:]
        assert not wrong[0], f"token {start} of {sample.spans} fits no kept cache and no new one: {gaps.round(3)}"
        found.append(start + int(wrong.argmax()))


def switches(sample):
    return [span.start for span in sample.spans[1:]]


async def keep_refitting(replica, publisher, served, models, modes, lanes=3, max_tokens=40, routing=False):
    """Refits once in each of `modes`, with `models` in turn, while groups come and go.

    All prompts begin alike, and each second one continues a finished sample, so a stale prefix would be taken up.
    Returns the model of each version, and each sample with its prompt.
    """
    by_version, done, over, draws = {}, [], asyncio.Event(), random.Random(0)
    others = itertools.cycle(models)

    async def refit(mode):
        served.load_state_dict((model := next(others)).state_dict())
        by_version[version := publisher.publish()] = model
        replica.in_flight = mode
        try:
            await replica.refit(version)
        finally:
            replica.in_flight = "recompute"

    async def ask(prompt, count, tokens):
        params = SamplingParams(tokens, TEMPERATURE, routing=routing)
        request = GenerateRequest(prompt, draws.sample(range(999), count), params)
        samples = await replica.engine.generate(request)
        done.extend((prompt, sample) for sample in samples)
        return samples

    async def lane():
        while not over.is_set():
            prompt = PROMPT
            for _ in range(2):
                samples = await ask(prompt, 2, draws.randint(max_tokens // 2, max_tokens))
                prompt = [*prompt, *samples[0].tokens.tolist(), 7]

    async def work(amount):
        goal = await replica.engine.progress() + amount  # it counts passes or tokens
        while await replica.engine.progress() < goal:
            await asyncio.sleep(0.002)

    await refit("recompute")
    running = asyncio.gather(*(lane() for _ in range(lanes)))
    for mode in modes:
        await first([work(draws.randint(4, max_tokens // 2)), asyncio.shield(running)])
        await refit(mode)
    over.set()
    await running

    # A stale block can be found only behind fresh ones, and before the next commit. This makes sure of both.
    last = asyncio.ensure_future(ask(PROMPT, 2, 64))
    await first([work(4), asyncio.shield(last)])
    await refit(modes[0])
    for sample in await last:
        for length in (sample.spans[-1].start, len(sample.tokens)):
            await ask([*PROMPT, *sample.tokens[:length].tolist(), 7], 1, 2)
    return by_version, done

"""Templates with tools, a scripted engine, and the check of an episode on a real engine and trainer."""

import asyncio
import dataclasses

import numpy as np
import torch
import transformers

from pitstop.fleet.pool import Fleet
from pitstop.messages import LossSpec
from pitstop.models.huggingface import ModelInfo
from pitstop.rollout.environment import Environment
from pitstop.tasks import Reply, Task, ToolCall
from pitstop.trajectory import Example, Sample
from tests.support.cluster import config_for
from tests.support.models import byte_tokenizer, load, logprobs_of
from tests.support.rig import TEMPERATURE
from tests.support.rollouts import local, local_pool

TASK = Task(0, "tasks.jsonl, line 1", "Go.", "3", {"level": 2})
HERMES_CALL = "<tool_call>\n{{ c.function | tojson }}\n</tool_call>"


def template(content="{{ m.content }}", call=HERMES_CALL, end="<end>\n", opening=""):
    return (
        "{% if tools %}<start>tools:{{ tools | map(attribute='function.name') | join(',') }}<end>\n{% endif %}"
        "{% for m in messages %}<start>{{ m.role }}:" + content + "{% for c in m.tool_calls %}" + call + "{% endfor %}"
        f"{end}{{{{ '' }}}}{{% endfor %}}{{% if add_generation_prompt %}}<start>assistant:{opening}{{% endif %}}"
    )


def model_with(chat_template, tokenizer=None, stop_tokens=None, context=2048):
    tokenizer = tokenizer or byte_tokenizer()
    tokenizer.chat_template = chat_template
    config = transformers.PreTrainedConfig(max_position_embeddings=context)
    return ModelInfo(config, tokenizer, stop_tokens or [tokenizer.eos_token_id])


@dataclasses.dataclass
class Script:
    """An engine that gives these replies, as text or as tokens, each from a new version."""

    model: ModelInfo
    replies: list
    asked: list = dataclasses.field(default_factory=list)
    samples: list = dataclasses.field(default_factory=list)

    async def __call__(self, context, max_tokens, stop, images):
        reply = self.replies[turn := len(self.asked)]
        self.asked.append(context.tolist())
        await asyncio.sleep(0)
        if isinstance(reply, Exception):
            raise reply
        if isinstance(reply, str):
            reply = self.model.tokenizer.encode(reply + "<end>", add_special_tokens=False)
        tokens = reply[:max_tokens]
        self.samples.append(Sample.of(tokens, [-t / 1000 for t in tokens], [turn] * len(tokens), tokens == reply))
        return self.samples[-1]


def turns_of(segments):
    """Each run of sampled tokens, as its context and its tokens, logprobs and versions."""
    for segment in segments:
        assert segment.mask[-1]
        edges, done = np.flatnonzero(np.diff(segment.mask, append=False)) + 1, 0
        for start, stop in edges.reshape(-1, 2):
            own = slice(done, done := done + stop - start)
            parts = segment.tokens[:start], segment.tokens[start:stop], segment.logprobs[own], segment.versions[own]
            yield tuple(part.tolist() for part in parts)


def turn_of(context, sample):
    """Describes what an engine saw and gave, as `turns_of` does."""
    return list(context), sample.tokens.tolist(), sample.logprobs.tolist(), sample.versions.tolist()


def spell(text: str) -> str:
    return f"{len(text)} letters<end>"


async def spelling(task, session):
    """A random model writes no calls, so this makes one from each of its replies."""
    letters = 0
    for _ in range(3):
        reply = await session.reply()
        await session.call_tools(Reply("", tool_calls=[ToolCall("spell", {"text": reply.text})]))
        letters += len(reply.text)
    return letters


class Watched:
    """A real engine. It notes every turn, and lets `between_turns` finish before any but an episode's first."""

    def __init__(self, engine, prompt, between_turns):
        self._engine, self._prompt, self._between_turns = engine, prompt, between_turns
        self._waited_for = None
        self.turns = []

    async def generate(self, request):
        if not np.array_equal(request.prompt, self._prompt):
            self._waited_for = self._waited_for or asyncio.ensure_future(self._between_turns())
            await self._waited_for
        samples = await self._engine.generate(request)
        self.turns += [turn_of(request.prompt, sample) for sample in samples]
        return samples


def assert_tool_episodes_train_across_a_refit(rig, trainer):
    config = config_for(
        "unused",
        rollout={"samples": 3, "max_tokens": 6, "temperature": TEMPERATURE},
        environment={"function": f"{__name__}:spelling", "tools": [f"{__name__}:spell"]},
    )
    environment, models = Environment(config, model_with(template())), {}

    async def played(fleet, index):
        async with local_pool(config, model_with(template()), fleet) as pool:
            return await pool.play(TASK, index)

    rig.follow(trainer.run(trainer.ranks.address()))
    for step in range(2):
        version, saved = trainer.publish()
        models[version] = load(saved)
        if step == 0:
            rig.run(rig.replica.refit(version))

        async def refit(step=step, version=version):
            return step and await rig.replica.refit(version)

        engine = Watched(rig.engine, environment.prompt(TASK), refit)
        group = rig.run(played(Fleet([local(dataclasses.replace(rig.replica, engine=engine))]), step))
        examples = [Example(episode.segments, 0.02, n - 1.0) for n, episode in enumerate(group)]

        trained = list(turns_of(segment for example in examples for segment in example.segments))
        assert (
            sorted(trained) == sorted(engine.turns)
            and len(trained) == 9
            and [len(e.segments) for e in group] == [1] * 3
        )
        assert [set(versions) for *_, versions in trained] == [{min(models)}, {version}, {version}] * 3
        assert all((r.tool_calls, r.tool_errors) == (3, 0) for r in group)
        for context, tokens, logprobs, versions in trained:
            with torch.no_grad():
                expected = logprobs_of(models[versions[0]], context, tokens, TEMPERATURE)
            assert (expected - torch.tensor(logprobs)).abs().max() < 1e-3

        outputs = trainer.run(trainer.ranks.forward_backward(examples, LossSpec(temperature=TEMPERATURE)))
        for ours, rollout in zip(outputs, group, strict=True):
            gaps = (torch.tensor(ours) - torch.tensor(rollout.logprobs)).abs()
            current = torch.tensor(rollout.versions) == version
            assert gaps[current].max() < 1e-3 and (step == 0 or gaps[~current].max() > 1e-3)
        assert trainer.run(trainer.ranks.optim_step(lr=3e-3)) > 0

"""How a batch reaches real workers that have no model: 2 shares, each on 2 stages of 2 tensor-parallel ranks."""

import asyncio
from collections import defaultdict

import numpy as np
import pytest

from pitstop import codec, rpc
from pitstop.concurrency import cancel, together
from pitstop.errors import InputError, WorkerError
from pitstop.messages import LossSpec, Usage
from pitstop.rpc import Empty
from pitstop.trainers import client
from pitstop.trainers.messages import Enqueue
from pitstop.trajectory import Example, Sample, TokenSpan, Trajectory
from tests.support.cluster import Cluster, config_for
from tests.support.no_model import HUNGRY, HUNGRY_TOKENS, logprobs_at, start_ranks

pytestmark = pytest.mark.slow
MESSAGE_BYTES, SAMPLED = 4000, 40


@pytest.fixture(scope="module")
def started(tmp_path_factory):
    settings = {"backend": "tests.support.no_model:NoModel", "ranks": 8, "tp": 2, "pp": 2, "micro_batch_tokens": 100}
    with Cluster(tmp_path_factory.mktemp("logs")) as cluster:
        yield cluster.run, start_ranks(cluster, config_for("unused", trainer=settings, algorithm={"name": "ppo"}))


@pytest.fixture
def calls(monkeypatch):
    """Makes messages small, and records the body and the reply of each call, by route and then by rank."""
    calls, call = defaultdict(lambda: defaultdict(list)), rpc.Client.call

    async def recorded(self, route, body, *rest):
        reply = await call(self, route, body, *rest)
        calls[route][self].append((body, reply))
        return reply

    monkeypatch.setattr(client, "MESSAGE_BYTES", MESSAGE_BYTES)
    monkeypatch.setattr(rpc.Client, "call", recorded)
    return calls


def examples_of(count, extras=False):
    """Each has one to three segments. Its prompt is one of four."""
    draws, examples = np.random.default_rng(count), []

    def segment(number):
        prompt, tokens = np.full(5, number % 4), draws.integers(1000, size=SAMPLED)
        arrays = {"of_tokens": np.append(prompt, tokens).repeat(2).reshape(-1, 2), "of_sampled": tokens / 4}
        sample = Sample(tokens, logprobs_at(tokens), [TokenSpan(0, SAMPLED, 0)], extras=arrays if extras else {})
        return Trajectory.of(prompt, sample)

    for number in range(count):
        examples.append(Example([segment(number) for _ in range(1 + number % 3)], weight=0.5, advantages=number))
    return examples


def gradient_of(examples):
    return pytest.approx(sum(each.weight * each.advantages * each.sampled_count for each in examples))


def test_a_batch_goes_in_bounded_messages_that_are_encoded_once_and_one_rank_of_each_share_replies(started, calls):
    (run, trainer), examples = started, examples_of(60)
    outputs = run(trainer.forward_backward(examples, LossSpec(importance_cap=2)))
    assert all(np.array_equal(ours, each.logprobs) for ours, each in zip(outputs, examples, strict=True))
    assert run(trainer.optim_step(0)) == gradient_of(examples)

    sent = [[body for body, _ in each] for each in calls["/enqueue"].values()]
    assert len(sent) == 8 and len({tuple(map(id, bodies)) for bodies in sent}) == 2
    for bodies in sent:
        assert len(bodies) > 4 and max(map(len, bodies)) < MESSAGE_BYTES + 30
        assert len(codec.decode(bodies[0], Enqueue).micro_batches) > 2
    pages = [reply.nbytes for each in calls["/fetch"].values() for _, reply in each]
    assert len(calls["/fetch"]) == 2 and max(pages) == MESSAGE_BYTES and sum(pages) == 4 * 120 * SAMPLED


@pytest.mark.parametrize(
    ("loss", "role", "expected"),
    [
        (LossSpec(), "policy", set()),
        (LossSpec(kl=0.1), "policy", {"reference"}),
        (LossSpec(importance_cap=2), "policy", {"logprobs"}),
        (LossSpec(kl=0.1, importance_cap=2), "value", {"returns"}),
    ],
)
def test_only_the_arrays_that_a_loss_reads_are_sent_and_in_float32(started, calls, loss, role, expected):
    (run, trainer), [example] = started, examples_of(1)
    example.reference = example.returns = np.zeros(SAMPLED)
    run(trainer.forward_backward([example], loss, role))
    assert run(trainer.optim_step(0, role)) >= 0
    [[sent]] = codec.decode(max((each[0][0] for each in calls["/enqueue"].values()), key=len), Enqueue).micro_batches
    arrays = {name: getattr(sent, name) for name in ("reference", "returns", "logprobs")}
    assert {name for name, array in arrays.items() if array is not None and array.nbytes == 4 * SAMPLED} == expected


def test_each_call_has_its_own_loss_and_temperature_even_at_the_same_time(started, calls):
    (run, trainer), examples = started, examples_of(9)
    cold = trainer.forward_backward(examples, LossSpec("linear", temperature=0.5))
    hot, cold = run(together([trainer.forward(examples[:4], temperature=2), cold]))
    assert np.array_equal(np.concatenate(hot), np.concatenate([each.logprobs / 2 for each in examples[:4]]))
    assert np.array_equal(np.concatenate(cold), np.concatenate([each.logprobs * 2 for each in examples]))
    run(trainer.forward_backward(examples, LossSpec("clipped")))  # whose gradient is the opposite
    assert run(trainer.optim_step(0)) == 0
    with pytest.raises(WorkerError, match="unknown loss 'clip'; choose from clipped"):
        run(trainer.forward_backward(examples, LossSpec("clip")))


def test_what_an_abandoned_call_had_sent_is_not_trained_on(started, calls):
    (run, trainer), examples = started, examples_of(3)

    async def abandon():
        sending = asyncio.create_task(trainer.forward_backward(examples_of(600), LossSpec()))
        while len(calls["/enqueue"]) < 8:
            await asyncio.sleep(0)
        await cancel(sending)

    run(abandon())
    assert not calls["/forward_backward"]
    rank, [(abandoned, _), *_] = next(iter(calls["/enqueue"].items()))
    run(trainer.forward_backward(examples, LossSpec()))
    assert run(trainer.optim_step(0)) == gradient_of(examples)
    with pytest.raises(WorkerError, match="is not the one that this rank holds"):  # as when it is delivered late
        run(rank.call("/enqueue", abandoned, Empty, 30))


def test_extras_reach_the_micro_batch(started):
    (run, trainer), examples = started, examples_of(9, extras=True)
    for ours, example in zip(run(trainer.forward(examples)), examples, strict=True):
        added = [2 * each.tokens[4:-1] + each.sampled_tokens / 4 for each in example.segments]
        assert np.array_equal(ours, example.logprobs + np.concatenate(added))


def test_examples_that_cannot_share_a_micro_batch_are_refused_before_any_rank_starts(started, calls):
    run, trainer = started
    with pytest.raises(InputError, match=r"same extras.*none.*of_tokens \(int64\[2\] for each token\)"):
        run(trainer.forward(examples_of(1) + examples_of(1, extras=True)))
    examples = examples_of(2)
    examples[0].old = examples[0].logprobs
    with pytest.raises(InputError, match="have `old`, and others do not"):
        run(trainer.forward_backward(examples, LossSpec()))
    assert not calls["/enqueue"]


def test_tokens_are_counted_once_however_many_ranks_share_them(started):
    run, trainer = started
    run(trainer.usage())
    examples = examples_of(1) + examples_of(2)[1:]  # three segments; the last two share a prompt and a micro-batch
    run(trainer.forward(examples))
    run(trainer.forward_backward(examples, LossSpec()))
    run(trainer.optim_step(0.0))
    assert run(trainer.usage()) == Usage(tokens=3 * (5 + SAMPLED - 1) - 5)
    assert run(trainer.usage()) == Usage()


def hungry(number, tokens=SAMPLED):
    sampled = np.arange(tokens) + number
    return Example([Trajectory.of([HUNGRY], Sample.of(sampled, logprobs_at(sampled), [0] * tokens))], 0.5, number)


def test_a_lone_rank_that_runs_out_of_memory_halves_its_micro_batches_and_loses_no_gradient(tmp_path, caplog):
    settings = {"backend": "tests.support.no_model:NoModel", "micro_batch_tokens": 300}
    with Cluster(tmp_path) as cluster:
        run, trainer = cluster.run, start_ranks(cluster, config_for("unused", trainer=settings))
        run(trainer.forward_backward(examples_of(5), LossSpec()))
        run(trainer.optim_step(0))
        first, second = examples_of(9), [*examples_of(12), *map(hungry, range(8))]
        run(trainer.forward_backward(first, LossSpec()))
        outputs = run(trainer.forward_backward(second, LossSpec()))
        assert all(np.array_equal(ours, each.logprobs) for ours, each in zip(outputs, second, strict=True))
        assert run(trainer.optim_step(0)) == gradient_of(first + second)
        assert caplog.text.count("ran out of GPU memory, and goes on") == 2

        with pytest.raises(WorkerError, match=r"ran out of GPU memory.*trainer\.gradient_checkpointing"):
            run(trainer.forward_backward([hungry(0, 2 * HUNGRY_TOKENS)], LossSpec()))


def test_one_of_several_ranks_that_runs_out_of_memory_names_the_keys_to_change(started):
    run, trainer = started
    with pytest.raises(WorkerError, match=r"ran out of GPU memory.*trainer\.micro_batch_tokens"):
        run(trainer.forward([hungry(0, 2 * HUNGRY_TOKENS)]))

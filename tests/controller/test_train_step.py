"""What one step asks of the trainer, and what it refuses to learn from."""

import asyncio
from dataclasses import replace

import pytest
import torch

from pitstop.errors import LogprobGapError
from pitstop.messages import GenerateRequest, SamplingParams
from pitstop.trajectory import TokenSpan, Trajectory
from tests.controller.table import TableEngine, TableTrainer, begun, episode_of, fleet_of, learned, random_table
from tests.support.cluster import config_for

MIXED, TIED = [0.0, 1.0, 3.0, 0.5], [1.0] * 4
BACKWARD_ALL, UPDATE = ("forward_backward", "policy", 12), ("optim_step", "policy")


def step(rewards, engines=None, number=1, served=None, cuts=(), cut_off=None, **algorithm):
    """Takes one step on a group for each list of rewards. The replicas take the groups in turn."""
    config = config_for("m", algorithm=algorithm, rollout={"max_tokens": 8}, trainer={"lr": 5.0})
    trainer, fleet = TableTrainer(), fleet_of(*engines or [TableEngine(random_table())])

    async def group(index, its_rewards):
        replica = fleet.replicas[index % len(fleet.replicas)]
        samples = await replica.engine.generate(GenerateRequest([index], [*range(4)], SamplingParams(8, 1.0)))
        return [
            replace(
                episode_of(Trajectory.of([index], sample), reward or 0.0, replica.name, cuts),
                unscored=reward is None,
                stopped=cut_off is None or reward != cut_off,
            )
            for sample, reward in zip(samples, its_rewards, strict=True)
        ]

    async def run():
        batch = [await group(*pair) for pair in enumerate(rewards)]
        if served:
            vars(fleet.replicas[0].engine).update(vars(served))
        return await learned(config, trainer, fleet, batch, number)

    return trainer, asyncio.run(run()).metrics()


def test_groups_without_signal_are_skipped_and_the_update_is_the_same():
    skipping, metrics = step([MIXED, TIED, MIXED])
    assert skipping.calls == [("forward_backward", "policy", 8), UPDATE] and metrics["groups/tied"] == pytest.approx(
        1 / 3
    )
    needing_all, _ = step([MIXED, TIED, MIXED], kl=1e-12)
    assert needing_all.calls == [("forward", "reference", 12), BACKWARD_ALL, UPDATE]
    torch.testing.assert_close(skipping.tables["policy"], needing_all.tables["policy"])
    assert not torch.allclose(skipping.tables["policy"], random_table())


@pytest.mark.parametrize("loss", [None, lambda logprobs, advantages: -advantages * logprobs])
def test_an_entropy_bonus_trains_episodes_without_an_advantage_under_any_loss(loss):
    config, trainer, engine = config_for("m", algorithm={"entropy": 0.3}), TableTrainer(), TableEngine(random_table())

    async def run():
        samples = await engine.generate(GenerateRequest([0], [*range(4)], SamplingParams(8, 1.0)))
        group = [episode_of(Trajectory.of([0], sample), 1.0, cuts=[4]) for sample in samples]
        await (await begun(config, trainer, fleet_of(engine), [group])).forward_backward(group, [0] * 4, loss)
        return group

    entropy, table = trainer.entropies(asyncio.run(run()), 1.0).mean(), trainer.tables["policy"]
    torch.testing.assert_close(table.grad, *torch.autograd.grad(-0.3 * entropy, table))
    assert table.grad.any()


@pytest.mark.parametrize("name", ["reinforce++", "ppo"])
def test_a_group_that_no_reward_applies_to_is_not_learned_as_a_group_of_zeros(name):
    trainer, metrics = step([MIXED, [None] * 4], name=name)
    assert ("forward_backward", "policy", 4) in trainer.calls and metrics["groups/tied"] == 0.5
    assert ("forward_backward", "policy", 8) in step([MIXED, [0.0] * 4], name=name)[0].calls


def test_only_what_comes_after_the_first_update_needs_a_forward_pass_of_its_own():
    trainer, metrics = step([MIXED] * 3, epochs=3)
    assert trainer.calls == [BACKWARD_ALL, UPDATE] * 3 and metrics["drift/updates"] > 0.01
    trainer, _ = step([MIXED] * 3, mini_batches=3)
    assert trainer.calls == [("forward", "policy", 8), *[("forward_backward", "policy", 4), UPDATE] * 3]


def test_many_updates_on_a_batch_stop_at_the_clip():
    drifts = [step([MIXED], epochs=200, clip_low=clip, clip_high=clip)[1]["drift/updates"] for clip in (0.2, 0.6)]
    assert 0.15 < drifts[0] < 0.4 < drifts[1] < 1


@pytest.mark.parametrize("name", ["grpo", "gspo", "rloo", "reinforce++", "ppo"])
def test_an_episode_teaches_the_same_in_one_segment_as_in_two(name):
    settings = {"name": name, "kl": 0.1, "epochs": 3}  # in a first update every ratio is 1
    whole, split = (step([MIXED, MIXED], cuts=cuts, **settings)[0] for cuts in ([], [4]))
    torch.testing.assert_close(whole.tables, split.tables)


@pytest.mark.parametrize("updates", [{}, {"mini_batches": 2}])
@pytest.mark.parametrize(("level", "cap"), [("sequence", 100.0), ("sequence_mask", 1.0)])
def test_an_episodes_importance_weight_is_the_same_in_one_segment_as_in_two(updates, level, cap):
    def table(cuts, importance):
        engines, served = [TableEngine(random_table() + 0.3 * random_table(5), 1)], TableEngine(random_table(), 3)
        settings = {"max_staleness": 2, "importance": importance, "importance_cap": cap} | updates
        return step([MIXED, MIXED], engines, 4, served, cuts, **settings)[0].tables["policy"]

    torch.testing.assert_close(table([], level), table([4], level))
    assert not torch.allclose(table([], level), table([], "token"), atol=1e-3)


def test_episodes_on_which_the_engine_and_the_trainer_disagree_are_left_out():
    settings = {"max_staleness": 2, "importance": "off", "average": "tokens", "mask_mismatch": 2.0}
    stale, served = TableEngine(random_table(5), 1), TableEngine(random_table(), 3)
    _, metrics = step([MIXED] * 2, [stale, served], 4, served, **settings)
    assert metrics["episode/mismatched"] == pytest.approx(1 / 2)
    _, halved = step([TIED, MIXED], [served], 4, **settings)  # whose first group counts in the average
    assert metrics["grad_norm"] == pytest.approx(2 * halved["grad_norm"]) and halved["episode/mismatched"] == 0


def test_a_kl_in_the_reward_takes_one_forward_pass_of_the_policy():
    trainer, _ = step([MIXED] * 3, kl=0.1, kl_in="reward", mini_batches=3)
    assert [call for call in trainer.calls if call[0] == "forward"] == [
        ("forward", r, 12) for r in ("reference", "policy")
    ]


def test_the_clip_fraction_is_zero_until_the_policy_has_moved():
    fractions = [step([MIXED, TIED], epochs=epochs)[1]["clip/fraction"] for epochs in (1, 40)]
    assert fractions[0] == 0 and 0 < fractions[1] < 0.5  # the tied group's tokens count, and are never clipped


@pytest.mark.parametrize(("average", "divisor"), [("sequences", 1), ("tokens", 3 / 4)])
def test_a_truncated_episode_is_left_out_of_the_loss_and_not_of_the_advantages(average, divisor):
    rewards = [0.0, 1.0, 3.0, 4 / 3]  # the last is the mean, and so has no advantage
    plain, masked = (
        step([rewards], cut_off=4 / 3, average=average, mask_truncated=mask)[1]["grad_norm"] for mask in (False, True)
    )
    assert masked == pytest.approx(plain / divisor, rel=1e-4)
    trainer, _ = step([MIXED], cut_off=3.0, average=average, mask_truncated=True, kl=0.1)
    assert ("forward_backward", "policy", 3) in trainer.calls
    assert step([TIED], cut_off=1.0, average=average, mask_truncated=True, kl=0.1)[1]["grad_norm"] == 0


def test_ppo_also_trains_the_value_model():
    trainer, metrics = step([MIXED] * 3, name="ppo", value_lr=1.0)
    value = [("forward_backward", "value", 12), ("optim_step", "value")]
    assert trainer.calls == [("forward", "value", 12), BACKWARD_ALL, UPDATE, *value]
    assert trainer.tables["value"].max() > 0 and metrics["value/loss"] > 0


def test_dapo_leaves_tied_groups_out_of_the_average():
    with_tied, without = (step(batch, name="dapo")[0] for batch in ([MIXED, TIED], [MIXED]))
    torch.testing.assert_close(with_tied.tables, without.tables)


@pytest.mark.parametrize("name", ["grpo", "dapo"])
def test_a_batch_without_signal_is_still_checked(name):
    trainer, metrics = step([TIED] * 3, name=name)
    assert trainer.calls == [("forward_backward", "policy", 0), ("forward", "policy", 8), UPDATE]
    assert metrics["grad_norm"] == 0 and metrics["groups/tied"] == 1


def test_a_broken_replica_is_named_though_its_groups_are_skipped():
    with pytest.raises(LogprobGapError, match="engine-1's logprobs differ"):
        step([MIXED, TIED] * 2, [TableEngine(random_table()), TableEngine(random_table(5))])


def test_a_batch_that_is_all_stale_is_checked_by_a_probe():
    def stale_step(served):
        return step([MIXED], [TableEngine(random_table(5), 1)], 4, TableEngine(served, 3), max_staleness=2)[1]

    metrics = stale_step(random_table())
    assert metrics["logprob_gap/max"] < 1e-5 and metrics["drift/sampling"] > 0.5
    with pytest.raises(LogprobGapError, match="engine-0's logprobs differ"):
        stale_step(random_table(5))


def test_with_keep_only_turns_that_began_under_the_trainers_version_are_judged():
    def judged(in_flight, served, given):
        """The batch's samples switch to version 3 after a token, and have the logprobs of another table."""
        config = config_for("m", algorithm={"max_staleness": 2}, refit={"in_flight": in_flight})
        tokens, logprobs = list(range(100)), [-1.0] * (99 - given)
        spans = [TokenSpan(1, 2, 2), TokenSpan(2 + given, 100, 3)]
        group = [episode_of(Trajectory([0, 1], spans[:1], [0]), reward) for reward in MIXED]
        batch = [[replace(episode, segments=[Trajectory(tokens, spans, logprobs)]) for episode in group]]
        return asyncio.run(learned(config, TableTrainer(), fleet_of(TableEngine(served, 3)), batch, 4)).metrics()

    assert judged("keep", random_table(), given=0)["logprob_gap/max"] < 1e-5
    with pytest.raises(LogprobGapError, match="over 64 tokens"):  # of the probe
        judged("keep", random_table(5), given=0)
    for in_flight, given in (("recompute", 0), ("keep", 1)):  # given tokens start a new request
        with pytest.raises(LogprobGapError, match=f"over {4 * (98 - given)} tokens"):
            judged(in_flight, random_table(), given)


@pytest.mark.parametrize("version", [-1, 0, 4])
def test_tokens_from_outside_the_bound_are_never_trained_on(version):
    with pytest.raises(LogprobGapError, match=f"sampled with version {version}, where this step may learn from 1 to 3"):
        step([MIXED], [TableEngine(random_table(), version)], 4, max_staleness=2)

"""Takes steps with verl's own trainer, workers and FSDP engine, on a CPU and on a model that is one table.

    PYTHONPATH=.engines/verl python tests/rigs/verl/steps.py CASES RESULTS

Everything that computes is verl's: the config, the reward manager, `PPOTrainer._step_once`, the cuts into mini-batches
and micro-batches, the losses, the optimizer and its schedule. Only what moves data is replaced: Ray's calls are plain
calls, and the TransferQueue is a dict. The one rank has no sockets.
"""

import asyncio
import gc
import pickle
import sys
from functools import cache, partial
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import MagicMock

import numpy as np
import ray
import torch
import torch.distributed as dist
import transfer_queue
from hydra import compose, initialize_config_module
from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra.core.override_parser.overrides_parser import OverridesParser
from omegaconf import open_dict
from torch.testing._internal.distributed.fake_pg import FakeStore
from verl import DataProto
from verl.experimental.reward_loop.reward_manager import get_reward_manager_cls
from verl.plugin.platform.platform_cuda import PlatformCUDA
from verl.plugin.platform.platform_manager import set_platform
from verl.trainer.distillation import distillation_ppo_loss
from verl.trainer.ppo.v1.trainer_sync import PPOTrainerSync
from verl.utils import tensordict_utils
from verl.utils.config import omega_conf_to_dataclass
from verl.workers.config import FSDPEngineConfig
from verl.workers.engine.fsdp.transformer_impl import FSDPEngineWithLMHead, FSDPEngineWithValueHead
from verl.workers.engine_workers import TrainingWorker
from verl.workers.utils.losses import ppo_loss, value_loss

MICRO_BATCH = 4  # sequences


class Cpu(PlatformCUDA):
    device_name = "cpu"
    device_module = MagicMock(**{f"max_memory_{kind}.return_value": 0 for kind in ("allocated", "reserved")})

    def current_device(self):
        return "cpu"


class Table(torch.nn.Module):
    """Row t has the logits of what follows token t, or the value of the state that ends with it."""

    def __init__(self, rows):
        super().__init__()
        self.rows = torch.nn.Parameter(rows.clone())

    def forward(self, input_ids, **_):
        return SimpleNamespace(logits=self.rows[input_ids])


class Queue:
    """Holds the fields of one batch."""

    def __init__(self):
        self.fields = {}

    def get(self, keys, partition_id, select_fields=None):
        return tensordict_utils.get_tensordict({n: v for n, v in self.fields.items() if n in (select_fields or [n])})

    def put(self, keys, partition_id, fields):
        self.fields |= dict(fields.items())
        return self.batch


class Group:
    """Stands for a Ray worker group of one `TrainingWorker`, and records each of its updates."""

    def __init__(self, queue, rows, optim=None, loss=None):
        self._queue, self.updates = queue, []
        kind = FSDPEngineWithValueHead if rows.shape[1] == 1 else FSDPEngineWithLMHead
        model = MagicMock(use_remove_padding=True, lora_rank=0, get={"use_remove_padding": True}.get)
        sizes = {"micro_batch_size_per_gpu": MICRO_BATCH, "infer_micro_batch_size_per_gpu": None}
        engine = kind(model, FSDPEngineConfig(use_torch_compile=False, use_dynamic_bsz=False, **sizes), optim, None)
        engine.module, engine._autocast_dtype = Table(rows), torch.float32
        if optim:
            engine.optimizer = engine._build_optimizer(engine.module)
            engine.lr_scheduler = engine._build_lr_scheduler(engine.optimizer)
            engine.optimizer_step = partial(self._recorded_step, engine.optimizer_step)
        self.engine, self._loss, self._losses = engine, loss, []
        self._worker = object.__new__(TrainingWorker)  # its `__init__` asks Ray where it runs
        profiler = MagicMock(**{"check_enable.return_value": False})
        vars(self._worker).update(engine=engine, engine_config=engine.engine_config, model_config=model)
        vars(self._worker).update(device_name="cpu", flops_counter=None, profiler=profiler, loss_fn=self._recorded_loss)

    def infer_batch(self, batch):
        data = self._data(batch, micro_batch_size_per_gpu=len(batch))
        self._queue.put(None, None, self._worker.infer_batch(data).exclude("metrics"))
        return MagicMock(__len__=lambda _: len(batch))

    def update_actor(self, batch):
        self._worker.train_mini_batch(self._data(batch))
        return {"metrics": {"mfu": [0]}}

    def train_mini_batch(self, batch):
        output = self.update_actor(batch)
        return SimpleNamespace(get=lambda: output)

    compute_log_prob = compute_ref_log_prob = infer_batch

    def _data(self, batch, **more):
        data = self._queue.get(None, None)
        tensordict_utils.assign_non_tensor(data, **batch.extra_info, **more)
        return data

    def _recorded_loss(self, **arguments):
        loss, metrics = self._loss(**arguments)
        self._losses.append(loss.item())
        return loss, metrics

    def _recorded_step(self, step):
        rows, lr = self.engine.module.rows, self.engine.optimizer.param_groups[0]["lr"]
        update = {"loss": sum(self._losses), "gradient": rows.grad.clone(), "lr": float(lr)}
        norm = step()
        self._losses.clear()
        self.updates.append(update | {"weights": rows.detach().clone()})
        return norm


@cache
def _defaults(*groups):
    with initialize_config_module("verl.trainer.config", version_base=None):
        return pickle.dumps(compose("ppo_trainer", list(groups)))


def composed(arguments):
    """Returns the config that `main_ppo` gets. Its defaults are composed once, since that takes a second."""
    groups = [argument for argument in arguments if argument.startswith("model_engine=")]
    config = pickle.loads(_defaults(*groups))
    overrides = OverridesParser.create().parse_overrides([each for each in arguments if each not in groups])
    ConfigLoaderImpl._apply_overrides_to_config(overrides, config)
    return config


def dataclass_of(section):
    """Returns the actor's or the critic's settings, without those that take long or would load a tokenizer."""
    with open_dict(section):
        for name in ("profiler", "checkpoint", "model"):
            section.pop(name, None)
    return omega_conf_to_dataclass(section)


def scores(config, rows):
    """Returns each row's reward on its last token, after the reward manager has shaped it."""

    async def given(ground_truth, **_):
        return ground_truth

    async def shaped(row):
        manager = get_reward_manager_cls(config.reward.reward_manager.name)(config, MagicMock(), given)
        tensors = {"responses": row["responses"], "attention_mask": torch.ones_like(row["input_ids"])}
        others = {"data_source": "", "reward_model": {"ground_truth": row["reward"]}}
        data = DataProto.from_dict(
            {n: v[None] for n, v in tensors.items()}, {n: np.array([v]) for n, v in others.items()}
        )
        on_tokens = torch.zeros(len(row["responses"]))
        on_tokens[-1] = (await manager.run_single(data))["reward_score"]
        return on_tokens

    async def every():
        return [await shaped(row) for row in rows]

    return asyncio.run(every())


def fields_of(config, groups):
    """Returns a batch as verl's agent loop leaves it in the queue."""
    rows = [
        episode
        | {"responses": episode["tokens"], "input_ids": torch.cat([episode["prompt"], episode["tokens"]])}
        | {"uid": f"prompt{number}"}
        for number, group in enumerate(groups)
        for episode in group
    ]
    masks = [torch.ones_like(row["responses"]) for row in rows]
    columns = {
        "prompts": [row["prompt"] for row in rows],
        "responses": [row["responses"] for row in rows],
        "input_ids": [row["input_ids"] for row in rows],
        "position_ids": [torch.arange(len(row["input_ids"])) for row in rows],
        "response_mask": masks,
        "loss_mask": masks,
        "rm_scores": scores(config, rows),
        "teacher_logprobs": [torch.nn.functional.pad(r["teacher"], (len(r["prompt"]) - 1, 1))[:, None] for r in rows],
    }
    if config.actor_rollout_ref.rollout.calculate_log_probs:
        columns["rollout_log_probs"] = [row["logprobs"] for row in rows]
    nested = {name: torch.nested.as_nested_tensor(each, layout=torch.jagged) for name, each in columns.items()}
    return nested | {"uid": [row["uid"] for row in rows]}


def updates(arguments, steps, tables, groups):
    """Returns the advantages of each step, and each update of the policy and of the value model."""
    config, queue = composed(arguments), Queue()
    transfer_queue.kv_batch_get, transfer_queue.kv_batch_put = queue.get, queue.put
    config.actor_rollout_ref.actor.optim.total_training_steps = config.critic.optim.total_training_steps = steps
    trainer, actor = PPOTrainerSync(config), dataclass_of(config.actor_rollout_ref.actor)
    loss = partial(ppo_loss, config=actor)
    if trainer.use_teacher_policy:
        trainer.distillation_config = omega_conf_to_dataclass(config.distillation)
        loss = partial(distillation_ppo_loss, config=actor, distillation_config=trainer.distillation_config)
    trainer.actor_rollout_wg = Group(queue, tables["policy"], actor.optim, loss)
    trainer.ref_in_actor, trainer.ref_policy_wg = False, Group(queue, tables["reference"])
    if trainer.use_critic:
        critic = dataclass_of(config.critic)
        trainer.critic_wg = Group(queue, tables["value"][:, None], critic.optim, partial(value_loss, config=critic))
    trainer.reward_loop_manager, trainer.checkpoint_manager, trainer.curr_step_profile = MagicMock(), MagicMock(), False
    trainer._balance_batch = lambda batch, metrics: batch  # it would choose other mini-batches
    trainer.replay_buffer.sample = lambda **_: (queue.batch, {})

    advantages, fields = [], fields_of(config, groups)
    keys = [f"{uid}_{number}_0" for number, uid in enumerate(fields["uid"])]
    for trainer.global_steps in range(1, steps + 1):
        queue.fields = dict(fields)
        queue.batch = transfer_queue.KVBatchMeta(keys=keys, tags=[{} for _ in keys], partition_id="train")
        trainer._step_once({}, {}, len(groups))
        advantages.append(queue.fields["advantages"].values().clone())
    value = trainer.critic_wg.updates if trainer.use_critic else []
    return {"advantages": advantages, "policy": trainer.actor_rollout_wg.updates, "value": value}


def megatron_rates(arguments, steps):
    """Returns the learning rate of each step from the schedule that verl builds on Megatron."""
    sys.path.extend(map(str, Path(__file__).parents[3].glob(".engines/megatron/lib/*/site-packages")))
    from verl.utils.megatron.optimizer import get_megatron_last_lr, get_megatron_optimizer_param_scheduler

    optim = composed(arguments).actor_rollout_ref.actor.optim
    optim.total_training_steps, optimizer, rates = steps, torch.optim.AdamW([torch.zeros(1)]), []
    schedule = get_megatron_optimizer_param_scheduler(optimizer, omega_conf_to_dataclass(optim))
    for _ in range(steps):
        rates.append(get_megatron_last_lr(optimizer))
        schedule.step(1)
    return rates


def main(cases, results):
    ray.init, ray.get = None, lambda futures: futures  # so that nothing can start Ray
    set_platform(Cpu())
    dist.init_process_group("fake", rank=0, world_size=1, store=FakeStore())
    gc.freeze()  # or collections of all that was imported take a third of the time
    given = torch.load(cases).items()
    torch.save({name: (updates if "groups" in case else megatron_rates)(**case) for name, case in given}, results)


if __name__ == "__main__":
    main(*sys.argv[1:])

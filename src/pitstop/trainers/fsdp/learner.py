"""A transformers model sharded with FSDP2: float32 master weights, and compute in the run's dtype."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor
from torch.utils.checkpoint import checkpoint

from pitstop.models import load_model
from pitstop.protocols import TrainerSpec
from pitstop.refit.weights import Inspector, Weights, local_tensor
from pitstop.trainers import worker
from pitstop.trainers.fsdp.policy import Policy
from pitstop.trainers.micro_batch import MicroBatch
from pitstop.trainers.offload import HostCopies


class FsdpLearner:
    def __init__(self, spec: TrainerSpec, device: torch.device) -> None:
        config = spec.config
        self._dtype = getattr(torch, config.dtype)
        self._max_grad_norm = config.trainer.max_grad_norm
        # In its stored dtype a checkpoint is mapped, not copied, so ranks share it until each has cut its shards.
        self._model = load_model(spec.model, "float32" if config.dtype == "float32" else "auto")
        self._policy = Policy(self._model, config.rollout.temperature)
        self._host = HostCopies()
        self.weights: Weights = Inspector(self._model, self._host.readable)

        mesh = init_device_mesh(device.type, (dist.get_world_size(),))
        # Inputs are left alone: rotary tables and the like come in the dtype the model wants.
        precision = MixedPrecisionPolicy(self._dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
        for block in _blocks(self._model):
            if config.trainer.gradient_checkpointing:  # transformers' own switch needs train mode, and so dropout
                block.forward = functools.partial(checkpoint, block.forward, use_reentrant=False)
            fully_shard(block.float(), mesh=mesh, mp_policy=precision)
        fully_shard(self._policy.float(), mesh=mesh, mp_policy=precision)
        self._optimizer = torch.optim.AdamW(
            self._policy.parameters(),
            betas=(config.trainer.betas[0], config.trainer.betas[1]),
            weight_decay=config.trainer.weight_decay,
            fused=True,
        )

    def accumulate(self, micro_batches: Sequence[MicroBatch], loss: worker.Loss) -> None:
        for batch in micro_batches:
            logprobs = self._policy(batch.inputs, batch.predicts, batch.targets)
            (loss(batch, logprobs) * dist.get_world_size()).backward()  # FSDP takes the mean over ranks

    def update(self, lr: float) -> float:
        norm = nn.utils.clip_grad_norm_(self._policy.parameters(), self._max_grad_norm)
        for group in self._optimizer.param_groups:
            group["lr"] = lr
        self._optimizer.step()
        self._optimizer.zero_grad()
        return _whole(norm).item()

    def offload(self) -> None:
        moments = [value for state in self._optimizer.state.values() for value in state.values() if value.ndim]
        self._host.offload(map(local_tensor, [*self._policy.parameters(), *moments]))

    def onload(self) -> None:
        self._host.restore()

    def save(self, folder: str) -> None:
        """Saves in the run's dtype: the weights that were served."""
        gathered: dict[int, torch.Tensor] = {}  # by parameter, so that tied ones stay one tensor
        state = self._model.state_dict(keep_vars=True)
        for tensor in state.values():
            if id(tensor) not in gathered:
                whole = _whole(tensor.detach().to(self._dtype) if isinstance(tensor, nn.Parameter) else tensor)
                gathered[id(tensor)] = whole.cpu() if dist.get_rank() == 0 else torch.empty(0)
        if dist.get_rank() == 0:
            self._model.save_pretrained(folder, state_dict={key: gathered[id(tensor)] for key, tensor in state.items()})
            self._model.config.dtype = self._dtype  # transformers has recorded that of the master weights
            self._model.config.save_pretrained(folder)


def _whole(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def _blocks(model: Any) -> list[nn.Module]:
    """The decoder's layers: the members of its outermost module lists."""
    blocks, pending = [], [model.get_decoder()]
    while pending:
        module = pending.pop()
        if isinstance(module, nn.ModuleList):
            blocks += [block for block in module if type(block).__name__ in (model._no_split_modules or ())]
        else:
            pending += module.children()
    return blocks


if __name__ == "__main__":
    worker.main(FsdpLearner)

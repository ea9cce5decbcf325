"""Trains a transformers model that is sharded with FSDP2."""

import functools
import math
from collections.abc import Sequence
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch.distributed.fsdp import FSDPModule

from pitstop.config.schema import Config
from pitstop.messages import Role, TrainerSpec
from pitstop.models.vision import tower_parameters
from pitstop.refit.layout.shards import Shard
from pitstop.refit.model.inventory import Inventory, StateDictView, Weights, local_box, local_tensor
from pitstop.trainers import worker
from pitstop.trainers.checkpoint import Export
from pitstop.trainers.compiled import runs_compiled
from pitstop.trainers.dither import dither
from pitstop.trainers.fsdp.images import ImageReader
from pitstop.trainers.fsdp.loading import Loader
from pitstop.trainers.fsdp.policy import Critic, Policy
from pitstop.trainers.fsdp.prefix_sharing import share_prefixes
from pitstop.trainers.fsdp.saving import Saver
from pitstop.trainers.fsdp.sharding import blocks_of, gradient_norm, optimizer_groups, shard
from pitstop.trainers.layers import Layers, freeze_routers
from pitstop.trainers.messages import Place
from pitstop.trainers.micro_batch import MicroBatch, packing_for
from pitstop.trainers.offload import HostCopies
from pitstop.trainers.packing import Packing
from pitstop.trainers.replay import RoutingReplay

if TYPE_CHECKING:
    from pitstop.trainers.fsdp.lora import FsdpLora


class FsdpLearner:
    """Implements `Learner` with AdamW on float32 master weights, and computes in the run's dtype."""

    def __init__(self, spec: TrainerSpec, device: torch.device, role: Role = "policy") -> None:
        config = spec.config
        self._dtype = getattr(torch, config.dtype)
        self._settings, self._device = config.trainer, device
        loader = Loader(spec.model, "float32" if config.dtype == "float32" else "auto", tower=config.data.images)
        model = loader.model  # on `meta` until it has been sharded
        model.requires_grad_(role != "reference")
        if config.trainer.freeze_router:
            freeze_routers(model)
        idle = [] if config.trains_tower else tower_parameters(model)
        for name in idle:
            model.get_parameter(name).requires_grad_(False)
        self.spare = {f"model.{name}" for name in idle}  # a stored run on text may have a state for these
        if role == "policy":
            self._saver = Saver(model, Path(spec.model), self._dtype)
        self._lora = _lora_in(model, config) if role == "policy" and config.trainer.lora_rank else None
        self.place = Place(dist.get_rank())
        images = ImageReader(model, spec.model) if config.data.images else None
        self._network: Any = Critic(model, images) if role == "value" else Policy(model, images=images)
        self._host = HostCopies()

        # One rank has nothing to gather or reduce, so it casts its weights once for all the micro-batches of a call.
        self._casts_once = dist.get_world_size() == 1 and role != "reference" and not self._lora
        blocks = blocks_of(model)
        self._layers = Layers(blocks, RoutingReplay.in_transformers(model) if config.trainer.routing_replay else None)
        shard(self._network, blocks, config.trainer, device, self._dtype, reshards=not self._casts_once)
        loader.fill(self._network, device)
        if self._lora:
            self._lora.follow_shards()
        if role == "policy":
            self._model = self._lora.plain if self._lora else model  # what is saved
            self.weights: Weights = StateDictView(self._lora.published() if self._lora else model, self._host.view)
        packing = packing_for(config, device)
        self.packing: Packing = packing if packing != "padded" and share_prefixes(model) else "padded"
        # After a pass that failed halfway, the network itself has gathered copies in place of some of these.
        self._masters = dict(self._network.named_parameters())
        self._optimizer = torch.optim.AdamW(
            optimizer_groups(self._masters.values()),
            betas=(config.trainer.betas[0], config.trainer.betas[1]),
            weight_decay=config.trainer.weight_decay,
            fused=True,
        )
        trained = {name: master for name, master in self._masters.items() if master.requires_grad}
        dither([Shard(name, local_box(name, each), local_tensor(each)) for name, each in trained.items()], self._dtype)

    def forward(self, micro_batches: Sequence[MicroBatch]) -> list[torch.Tensor]:
        with torch.no_grad():
            outputs = list(map(self._outputs, micro_batches))
        for module in self._network.modules():
            if isinstance(module, FSDPModule):
                module.reshard()  # it would stay gathered for a backward pass, and so miss the next step
        return outputs

    def forward_base(self, micro_batches: Sequence[MicroBatch]) -> list[torch.Tensor]:
        assert self._lora
        with self._lora.switched_off():
            return self.forward(micro_batches)

    def forward_backward(
        self, micro_batches: Sequence[MicroBatch], losses: Sequence[worker.Loss]
    ) -> list[torch.Tensor]:
        outputs = []
        # Until it is reduced, a call's gradient has memory of its own, beside that of any earlier call.
        defers = self._casts_once and all(master.grad is None for master in self._masters.values())
        for number, (batch, loss) in enumerate(zip(micro_batches, losses, strict=True), 1):
            self._reduce_after_backward(not defers or number == len(losses))
            output = self._outputs(batch)
            (loss(output) * dist.get_world_size()).backward()  # FSDP takes the mean over ranks
            outputs.append(output.detach())
        return outputs

    def optim_step(self, lr: float, loss_scale: float = 1.0) -> float:
        gradients = [local_tensor(master.grad) for master in self._masters.values() if master.grad is not None]
        for gradient in gradients if loss_scale != 1 else ():
            gradient.div_(loss_scale)
        norm = gradient_norm(gradients, self._settings.dp_replicate, self._device)
        if math.isfinite(norm):  # every rank has the same norm
            for gradient in gradients if norm > self._settings.max_grad_norm else ():
                gradient.mul_(self._settings.max_grad_norm / norm)
            for group in self._optimizer.param_groups:
                group["lr"] = lr
            self._optimizer.step()
            if self._lora:
                self._lora.follow_update()
        self._optimizer.zero_grad()
        return norm

    def drop_gradient(self) -> None:
        # FSDP's `reset_iter_state` needs torch 2.13, and leaves a gradient that is not yet reduced.
        self._reduce_after_backward(True)
        state = self._network._get_fsdp_state()
        state._lazy_init()  # of a model that has not yet run
        state._state_ctx.iter_forward_root = None
        for _ in range(2):  # the first passes over the layers whose backward pass has ended
            state._root_post_backward_final_callback()
            self._optimizer.zero_grad()

    def offload(self) -> None:
        moments = [value for state in self._optimizer.state.values() for value in state.values() if value.ndim]
        merged = self._lora.merged_copies().values() if self._lora else ()
        frozen = (local_tensor(master) for master in self._masters.values() if not master.requires_grad)
        self._host.offload(map(local_tensor, [*self._masters.values(), *merged, *moments]), frozen=frozen)

    def onload(self) -> None:
        self._host.onload()

    def save(self, folder: str) -> None:
        self._writer(copies=False)(Path(folder), self._hosts)

    def export(self) -> Export:
        return self._writer(copies=True)

    def state(self) -> Inventory:
        found = Inventory()
        for name, parameter in self._masters.items():
            if not parameter.requires_grad:
                continue
            adam = self._optimizer.state[parameter]
            if not adam:  # as Adam would start it, at this parameter's first gradient
                adam["step"] = torch.zeros((), device=parameter.device)
                adam["exp_avg"], adam["exp_avg_sq"] = torch.zeros_like(parameter), torch.zeros_like(parameter)
            for kind, tensor in {"weight": parameter, **adam}.items():
                found.shapes[key := f"{kind}/{name}"] = tuple(tensor.shape)
                if (box := local_box(key, tensor)).numel:
                    found.shards.append(Shard(key, box, local_tensor(tensor).detach()))
        return found

    def restored(self) -> None:
        if self._lora:
            self._lora.follow_update()

    @functools.cached_property
    def _hosts(self) -> dist.ProcessGroup:
        return dist.new_group(backend="gloo", timeout=timedelta(seconds=self._settings.timeout_s))

    def _writer(self, copies: bool) -> Export:
        """Returns what writes the weights in the run's dtype, and any adapters both merged into them and apart."""
        write_model = self._saver.writer(self._model, copies, self._lora.unmerged() if self._lora else ())
        write_adapters = self._lora.writer() if self._lora else None

        def write(folder: Path, group: dist.ProcessGroup) -> None:
            write_model(folder, group)
            if write_adapters and group.rank() == 0:
                write_adapters(folder / "adapter")

        return write

    def _outputs(self, batch: MicroBatch) -> torch.Tensor:
        fused = runs_compiled(self._settings, batch)
        self._layers.prepare(fused, batch.recompute, None if batch.routing is None else batch.routing.flatten(0, 1))
        return batch.whole(self._network(batch, fused))

    def _reduce_after_backward(self, reduces: bool) -> None:
        self._network.set_requires_gradient_sync(reduces)
        self._network.set_reshard_after_backward(reduces)


def _lora_in(model: Any, config: Config) -> "FsdpLora":
    from pitstop.trainers.fsdp.lora import FsdpLora  # peft takes seconds to import

    return FsdpLora(model, config)


if __name__ == "__main__":
    worker.main(FsdpLearner)

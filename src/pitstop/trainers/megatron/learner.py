"""Trains a model on Megatron-Core."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import transformers
from megatron.core import parallel_state
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig, finalize_model_grads
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.tensor_parallel import layers

from pitstop.errors import InputError
from pitstop.messages import Role, TrainerSpec
from pitstop.models.boxes import write_boxes
from pitstop.models.huggingface import meta_model
from pitstop.models.megatron.architecture import Architecture
from pitstop.models.megatron.families import EMBEDDING, HEAD
from pitstop.models.megatron.model import load_gpt, start_megatron
from pitstop.models.megatron.sharding import RowRange
from pitstop.models.megatron.weights import MegatronWeights
from pitstop.models.source import SourceModel
from pitstop.models.storage import stored_tensors
from pitstop.refit.layout.boxes import Box
from pitstop.refit.model.inventory import Inventory, Weights
from pitstop.trainers import worker
from pitstop.trainers.checkpoint import Export, copied_to_host
from pitstop.trainers.compiled import runs_compiled
from pitstop.trainers.dither import dither
from pitstop.trainers.layers import Layers, freeze_routers
from pitstop.trainers.lora_targets import spec_for
from pitstop.trainers.megatron.head import LogprobHead, ValueHead
from pitstop.trainers.megatron.lora import Lora
from pitstop.trainers.megatron.prefix_sharing import LayoutAttention, run_batch
from pitstop.trainers.megatron.replay import own_routing, replay_in
from pitstop.trainers.megatron.state import OptimizerState
from pitstop.trainers.messages import Place
from pitstop.trainers.micro_batch import MicroBatch, packing_for
from pitstop.trainers.offload import HostCopies
from pitstop.trainers.packing import Packing


class MegatronLearner:
    """Implements `Learner` on Megatron's DDP and distributed optimizer, which keeps float32 master weights."""

    def __init__(self, spec: TrainerSpec, device: torch.device, role: Role = "policy") -> None:
        config, trainer = spec.config, spec.config.trainer
        self._dtype = getattr(torch, config.dtype)
        model_config = transformers.AutoConfig.from_pretrained(spec.model, trust_remote_code=False)
        architecture = Architecture.of(model_config)
        if trainer.transformer_engine and device.type != "cuda":
            raise InputError("Transformer Engine runs only on GPUs; set trainer.transformer_engine = false")
        self.packing: Packing = packing_for(config, device)
        if role == "policy":
            start_megatron(trainer.tp, trainer.pp, trainer.ep, seed=config.seed, timeout_s=trainer.timeout_s)
            self._hosts = dist.new_group(backend="gloo", timeout=timedelta(seconds=trainer.timeout_s))
        if trainer.compile:
            layers.get_tensor_model_parallel_group_if_none = _tensor_parallel_group
        self.place = Place(parallel_state.get_data_parallel_rank(), parallel_state.is_pipeline_last_stage())

        gpt = load_gpt(
            spec.model,
            architecture,
            self._dtype,
            device,
            attention=LayoutAttention,
            trains=True,
            transformer_engine=trainer.transformer_engine,
        )
        self._settings, self._rotary, self._blocks = trainer, gpt.rotary_pos_emb, gpt.decoder.layers
        for block in self._blocks:
            # Compiled, Megatron's dispatcher reads the experts' sizes before their copy to the host has arrived.
            if trainer.compile and hasattr(block.mlp, "experts"):
                block.mlp.forward = torch.compiler.disable(block.mlp.forward)
        self._layers = Layers(self._blocks, replay_in(gpt) if trainer.routing_replay else None)
        self._head: Any = LogprobHead(architecture.vocabulary)
        self._has_gradient = False
        self._lora: Lora | None = None
        self._copies = HostCopies()
        if role == "reference":
            self._model: Any = gpt.requires_grad_(False)
            self._optimizer: Any = None
            return
        if trainer.freeze_router:
            freeze_routers(gpt)
        row_ranges = MegatronWeights(gpt, architecture).row_ranges
        if role == "policy":
            if trainer.lora_rank:
                adapter = spec_for(meta_model(model_config), trainer)
                self._lora = Lora(gpt, architecture, adapter, config, self._copies.view)
                self._boxes, row_ranges = self._lora.merged, self._lora.row_ranges
            else:
                self._boxes = MegatronWeights(gpt, architecture, once=True, view=self._copies.view)
            self.weights: Weights = self._lora.published() if self._lora else self._boxes
            self._read_source(Path(spec.model), architecture.tied)
        elif gpt.post_process:
            gpt.value_head = self._head = ValueHead(architecture.hidden).to(device, self._dtype)
            row_ranges[self._head.weight] = [
                RowRange(0, "value_head", (architecture.hidden,), Box.whole([architecture.hidden]))
            ]
        sharding = DistributedDataParallelConfig(use_distributed_optimizer=True, grad_reduce_in_fp32=True)
        self._model = DistributedDataParallel(gpt.config, sharding, gpt)
        adam = OptimizerConfig(
            lr=0.0,  # each step brings its own
            adam_beta1=trainer.betas[0],
            adam_beta2=trainer.betas[1],
            weight_decay=trainer.weight_decay,
            clip_grad=trainer.max_grad_norm,
            bf16=gpt.config.bf16,  # and never `fp16`, with which Megatron would keep a loss scale of its own
            params_dtype=self._dtype,
            use_distributed_optimizer=True,
        )
        # With no overrides, norms and biases decay like all else, so that a config means the same on every trainer.
        self._optimizer = get_megatron_optimizer(adam, [self._model], {}, use_gloo_process_groups=False)
        for group in self._optimizer.param_groups:  # without Transformer Engine or Apex it is torch's Adam, unfused
            group["fused"] = True
        self._state = OptimizerState(self._optimizer, row_ranges)
        dither(self._state.masters(), self._dtype)

    def forward(self, micro_batches: Sequence[MicroBatch]) -> list[torch.Tensor]:
        with torch.no_grad():
            return self._run(micro_batches, [torch.sum] * len(micro_batches), forward_only=True)

    def forward_base(self, micro_batches: Sequence[MicroBatch]) -> list[torch.Tensor]:
        assert self._lora
        with self._lora.switched_off():
            return self.forward(micro_batches)

    def forward_backward(
        self, micro_batches: Sequence[MicroBatch], losses: Sequence[worker.Loss]
    ) -> list[torch.Tensor]:
        self._has_gradient = True
        return self._run(micro_batches, losses, forward_only=False)

    def optim_step(self, lr: float, loss_scale: float = 1.0) -> float:
        if loss_scale != 1:
            self._model.scale_gradients(1 / loss_scale)
        finalize_model_grads([self._model])  # here, because a gradient that has been scattered cannot be added to
        for group in self._optimizer.param_groups:
            group["lr"] = lr
        # Megatron's step looks for values that are not finite only if it scales the loss. The norm is every rank's.
        self._optimizer.prepare_grads()
        norm = float(self._optimizer.get_grad_norm())
        if math.isfinite(norm):
            self._optimizer.step()
            self._state.steps += 1
            if self._lora:
                self._lora.follow_update()
        self.drop_gradient()
        return norm

    def drop_gradient(self) -> None:
        if self._optimizer:
            self._optimizer.zero_grad()
            self._model.zero_grad_buffer()
        self._has_gradient = False

    def save(self, folder: str) -> None:
        self._writer(self._boxes.inventory())(Path(folder), self._hosts)

    def export(self) -> Export:
        return self._writer(copied_to_host(self._boxes.inventory()))

    def state(self) -> Inventory:
        return self._state.inventory()

    def restored(self) -> None:
        self._state.restored()
        self._model.start_param_sync(force_sync=True)
        if self._lora:
            self._lora.follow_update()

    def offload(self) -> None:
        parameters = list(self._model.parameters())
        gradients = [parameter.main_grad for parameter in parameters if parameter.requires_grad]
        kept = [*parameters, *self._optimizer_state(), *(self._lora.merged_copies.values() if self._lora else ())]
        frozen = [parameter for parameter in parameters if not parameter.requires_grad]
        if self._has_gradient:
            self._copies.offload(kept + gradients, frozen=frozen)
        else:
            self._copies.offload(kept, zeros=gradients, frozen=frozen)

    def onload(self) -> None:
        self._copies.onload()

    def _read_source(self, folder: Path, tied: bool) -> None:
        """Keeps, on the first rank, the source's files and the tensors that no rank loaded. It is a collective."""
        loaded = [[name for each in self._boxes.holdings.values() for name in each.sources]] * self._hosts.size()
        dist.all_gather_object(loaded, loaded[0], self._hosts)
        if self._hosts.rank() == 0:
            stored = stored_tensors(folder)
            self._aliases = {HEAD: EMBEDDING} if tied and HEAD in stored else {}
            self._source = SourceModel(folder, stored, sorted(set(stored).difference(self._aliases, *loaded)))

    def _writer(self, weights: Inventory) -> Export:
        """Returns what writes the weights in the run's dtype, with all else that the source had, and any adapters."""
        gather_factors = self._lora.copied() if self._lora else None

        def write(folder: Path, group: dist.ProcessGroup) -> None:
            factors = gather_factors(group) if gather_factors else {}  # first, since a write may fail on one rank
            if group.rank():
                write_boxes(folder, weights, group)
            else:
                write_boxes(folder, weights, group, aliases=self._aliases, others=self._source.untrained)
                self._source.write_files(folder, self._dtype)
                if self._lora:
                    self._lora.write(folder / "adapter", factors)

        return write

    def _run(
        self, micro_batches: Sequence[MicroBatch], losses: Sequence[worker.Loss], forward_only: bool
    ) -> list[torch.Tensor]:
        # Megatron takes the mean over micro-batches and over data-parallel ranks.
        scale, outputs = len(micro_batches) * parallel_state.get_data_parallel_world_size(), []

        def forward(pairs: Iterator[tuple[MicroBatch, worker.Loss]], model: Any) -> tuple[torch.Tensor, Callable]:
            batch, loss = next(pairs)

            def on_the_last_stage(output: torch.Tensor) -> tuple[torch.Tensor, dict]:
                output = batch.whole(output)
                outputs.append(output.detach())
                return loss(output) * scale, {}

            fused = runs_compiled(self._settings, batch)
            self._layers.prepare(fused, batch.recompute, own_routing(batch, self._blocks))
            head = {"output_processor": functools.partial(self._head, fused=fused), "output_processor_context": batch}
            return run_batch(model, self._rotary, batch, **head), on_the_last_stage

        rows, width = micro_batches[0].inputs.shape  # required, though each micro-batch's own shape is used
        get_forward_backward_func()(
            forward_step_func=forward,
            data_iterator=zip(micro_batches, losses, strict=True),
            model=[self._model],
            num_microbatches=len(micro_batches),
            seq_length=width,
            micro_batch_size=rows,
            forward_only=forward_only,
        )
        return outputs

    def _optimizer_state(self) -> Iterator[torch.Tensor]:
        for part in self._optimizer.chained_optimizers if self._optimizer else ():  # the experts have their own
            for master in part.get_parameters():
                yield master
                yield from (value for value in part.optimizer.state.get(master, {}).values() if torch.is_tensor(value))


def _tensor_parallel_group(group: Any, is_expert: bool = False, **_: Any) -> Any:
    """Does as Megatron's own function does, without the warning at which torch would stop compiling a layer."""
    if group is not None:
        return group
    if is_expert:
        return parallel_state.get_expert_tensor_parallel_group()
    return parallel_state.get_tensor_model_parallel_group()


if __name__ == "__main__":
    worker.main(MegatronLearner)

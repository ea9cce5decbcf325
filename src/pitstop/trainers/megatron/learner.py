"""A Megatron model under Megatron's DDP and distributed optimizer, which keeps float32 master weights."""

import shutil
from collections.abc import Callable, Iterator, Sequence
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import transformers
from megatron.core import parallel_state
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig, finalize_model_grads
from megatron.core.extensions.transformer_engine import HAVE_TE
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.pipeline_parallel import get_forward_backward_func

from pitstop.megatron.architecture import Architecture
from pitstop.megatron.checkpoint import write_boxes
from pitstop.megatron.model import load_gpt, start_megatron
from pitstop.megatron.weights import MegatronWeights
from pitstop.protocols import TrainerSpec
from pitstop.refit.weights import Weights
from pitstop.trainers import worker
from pitstop.trainers.megatron.head import Head
from pitstop.trainers.micro_batch import MicroBatch
from pitstop.trainers.offload import HostCopies


class MegatronLearner:
    def __init__(self, spec: TrainerSpec, device: torch.device) -> None:
        config, trainer = spec.config, spec.config.trainer
        self._source, self._dtype = Path(spec.model), getattr(torch, config.dtype)
        self._model_config = transformers.AutoConfig.from_pretrained(spec.model, trust_remote_code=False)
        architecture = Architecture.of(self._model_config)
        start_megatron(trainer.tp, trainer.pp, trainer.ep, seed=config.seed, timeout_s=trainer.timeout_s)
        self._hosts = dist.new_group(backend="gloo", timeout=timedelta(seconds=trainer.timeout_s))

        gpt = load_gpt(
            spec.model,
            architecture,
            self._dtype,
            device,
            transformer_engine=HAVE_TE and device.type == "cuda",
            gradient_checkpointing=trainer.gradient_checkpointing,
        )
        sharding = DistributedDataParallelConfig(use_distributed_optimizer=True, grad_reduce_in_fp32=True)
        self._model = DistributedDataParallel(gpt.config, sharding, gpt)
        adam = OptimizerConfig(
            lr=trainer.lr,
            adam_beta1=trainer.betas[0],
            adam_beta2=trainer.betas[1],
            weight_decay=trainer.weight_decay,
            clip_grad=trainer.max_grad_norm,
            bf16=gpt.config.bf16,
            params_dtype=self._dtype,
            use_distributed_optimizer=True,
        )
        # With no overrides, norms and biases decay like all else, so that a config means the same on every trainer.
        self._optimizer = get_megatron_optimizer(adam, [self._model], {}, use_gloo_process_groups=False)
        self._head = Head(architecture.vocabulary, config.rollout.temperature)
        self._has_gradient = False
        self._copies = HostCopies()
        self._boxes = MegatronWeights(gpt, architecture, once=True, view=self._copies.view)
        self.weights: Weights = self._boxes

    def accumulate(self, micro_batches: Sequence[MicroBatch], loss: worker.Loss) -> None:
        if not micro_batches:
            return
        # Megatron takes the mean over micro-batches and over data-parallel ranks.
        scale = len(micro_batches) * parallel_state.get_data_parallel_world_size()

        def forward(batches: Iterator[MicroBatch], model: Any) -> tuple[torch.Tensor, Callable]:
            batch = next(batches)
            output = model(batch.inputs, None, None, output_processor=self._head, output_processor_context=batch)
            return output, lambda logprobs: (loss(batch, logprobs) * scale, {})

        self._has_gradient = True
        rows, width = micro_batches[0].inputs.shape  # required, though each micro-batch's own shape is used
        get_forward_backward_func()(
            forward_step_func=forward,
            data_iterator=iter(micro_batches),
            model=[self._model],
            num_microbatches=len(micro_batches),
            seq_length=width,
            micro_batch_size=rows,
        )

    def update(self, lr: float) -> float:
        finalize_model_grads([self._model])  # here, because a gradient that has been scattered cannot be added to
        for group in self._optimizer.param_groups:
            group["lr"] = lr
        _, norm, _ = self._optimizer.step()
        self._optimizer.zero_grad()
        self._model.zero_grad_buffer()
        self._has_gradient = False
        return float(norm)

    def save(self, folder: str) -> None:
        """Saves in the run's dtype: the weights that were served."""
        write_boxes(Path(folder), self._boxes.inventory(), self._hosts)
        if dist.get_rank() == 0:
            self._model_config.dtype = self._dtype
            self._model_config.save_pretrained(folder)
            if (generation := self._source / "generation_config.json").is_file():
                shutil.copyfile(generation, Path(folder, generation.name))

    def offload(self) -> None:
        parameters = list(self._model.parameters())
        gradients = [parameter.main_grad for parameter in parameters]
        kept = [*parameters, *self._optimizer_state()]
        if self._has_gradient:
            self._copies.offload(kept + gradients)
        else:
            self._copies.offload(kept, zeros=gradients)

    def onload(self) -> None:
        self._copies.onload()

    def _optimizer_state(self) -> Iterator[torch.Tensor]:
        for part in self._optimizer.chained_optimizers:  # the experts have their own
            for master in part.get_parameters():
                yield master
                yield from (value for value in part.optimizer.state.get(master, {}).values() if torch.is_tensor(value))


if __name__ == "__main__":
    worker.main(MegatronLearner)

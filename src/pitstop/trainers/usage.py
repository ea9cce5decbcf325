"""Counts what a trainer rank computes, and the GPU memory that it takes."""

import logging
from collections.abc import Iterable, Sequence

import numpy as np
import torch

from pitstop.messages import Role, TrainerSpec, Usage
from pitstop.models.flops import ModelFlops, peak_flops
from pitstop.models.same_model import config_of
from pitstop.trainers.lora_targets import adapter_of
from pitstop.trainers.packing import by_prefix
from pitstop.trajectory import Trajectory

log = logging.getLogger("pitstop")


class UsageMeter:
    """Keeps one rank's `Usage`. FLOPs are counted only on a GPU whose peak is known, since they serve only the MFU."""

    def __init__(self, spec: TrainerSpec, device: torch.device, shared: bool) -> None:
        """`shared` says whether a micro-batch computes a common prefix once."""
        self._device, self._shared = device, shared
        self._tokens, self._flops = 0, 0.0
        self._entropies: list[np.ndarray] = []
        self.updated = False  # whether the policy has had an update in this time
        self._peaks = _peak_by_gpu(device)
        self._models: dict[Role, ModelFlops] = {}
        if self._peaks:
            try:
                self._models = _flops_by_role(spec)
            except Exception:  # a model that trains must not fail for the sake of a metric
                log.exception("the model's FLOPs cannot be counted, so the run reports no MFU")
                self._peaks = {}

    def add(self, micro_batches: Iterable[Sequence[Trajectory]], role: Role, backward: bool) -> None:
        """Counts a pass that has run."""
        for segments in micro_batches:
            inputs = [segment.keys[:-1] for segment in segments]  # the last token is only predicted
            lengths, shared = list(map(len, inputs)), [common for _, common in by_prefix(inputs, self._shared)]
            if backward and role == "policy":
                self._tokens += sum(lengths) - sum(shared)
            if model := self._models.get(role):
                targets = 0 if role == "value" else sum(segment.sampled_count for segment in segments)
                self._flops += (model.training if backward else model.forward)(lengths, shared, targets)

    def add_entropies(self, entropies: np.ndarray) -> None:
        """Counts those of the policy as it was at the start, so that no later epoch counts a token again."""
        if not self.updated:
            self._entropies.append(entropies[np.isfinite(entropies)])

    def take(self) -> Usage:
        """Returns the usage since the last call. It waits for the GPU, so that the step's time covers its work."""
        peak_bytes = 0
        if self._device.type == "cuda":
            torch.cuda.synchronize(self._device)
            peak_bytes = torch.cuda.max_memory_reserved(self._device)
            torch.cuda.reset_peak_memory_stats(self._device)
        entropy = sum(float(each.sum(dtype=float)) for each in self._entropies), sum(map(len, self._entropies))
        usage = Usage(self._tokens, self._flops, self._peaks, peak_bytes, entropy)
        self._tokens, self._flops, self._entropies, self.updated = 0, 0.0, [], False
        return usage


def _peak_by_gpu(device: torch.device) -> dict[str, float]:
    if device.type != "cuda":
        return {}
    gpu = torch.cuda.get_device_properties(device)
    peak = peak_flops(gpu.name)
    return {str(gpu.uuid): peak} if peak else {}


def _flops_by_role(spec: TrainerSpec) -> dict[Role, ModelFlops]:
    config, trainer = config_of(spec.model), spec.config.trainer
    policy = ModelFlops.of(config, adapter_of(trainer, config) if trainer.lora_rank else None)
    plain = ModelFlops(policy.decoder, policy.head, 0, policy.attention)
    return {"policy": policy, "reference": plain, "value": plain}

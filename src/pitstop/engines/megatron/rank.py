"""Runs one tensor-parallel rank. As a program it is a rank after the first, and takes commands on standard input."""

import logging
import sys
from datetime import timedelta

import msgspec
import torch
import torch.distributed as dist
import transformers

from pitstop.announcement import announcing_failure
from pitstop.engines.megatron import commands
from pitstop.engines.megatron.batch import RankBatch
from pitstop.engines.megatron.experts import scatter_tokens
from pitstop.engines.megatron.lora import adapt
from pitstop.engines.serving.device import use_device
from pitstop.engines.serving.rank_weights import RankWeights
from pitstop.messages import EngineSpec
from pitstop.models.megatron.architecture import Architecture
from pitstop.models.megatron.model import load_gpt, start_megatron
from pitstop.models.megatron.weights import MegatronWeights
from pitstop.refit.receiver.worker import RefitWorker

log = logging.getLogger("pitstop")
_TIMEOUT = timedelta(minutes=30)  # of a collective; an idle rank waits on its pipe instead


class Rank:
    """Holds one rank's shard of the model and of each batch, and executes commands on them."""

    def __init__(self, spec: EngineSpec, index: int, rendezvous: str) -> None:
        self.device, self.dtype = use_device(spec, index), getattr(torch, spec.dtype)
        self.architecture = Architecture.of(
            transformers.AutoConfig.from_pretrained(spec.model, trust_remote_code=False)
        )
        self.architecture.check_layout("engine", spec.tp)
        dist.init_process_group("nccl" if spec.gpus else "gloo", rendezvous, _TIMEOUT, spec.tp, index)
        refit_worker = RefitWorker(dist.new_group(backend="gloo", timeout=_TIMEOUT))
        self._together = refit_worker.together
        start_megatron(spec.tp, seed=spec.seed, timeout_s=_TIMEOUT.total_seconds())
        self._model = load_gpt(spec.model, self.architecture, self.dtype, self.device).eval().requires_grad_(False)
        for layer in self._model.decoder.layers:
            if layer.is_moe_layer and spec.tp > 1:
                scatter_tokens(layer.mlp)
        boxes = MegatronWeights(self._model, self.architecture)
        adapter = adapt(self._model, boxes, spec.lora) if spec.lora else None
        self.weights = RankWeights(boxes, self._model.parameters(), refit_worker, adapter=adapter)
        self.batches: dict[int, RankBatch] = {}
        self._together(lambda: None)  # the replica is ready when its slowest rank is

    def execute(self, command: commands.Command) -> None:
        """Executes a command, as a collective. One about the weights that fails on any rank raises on all."""
        match command:
            case commands.StartBatch(batch, contexts, sampled):
                self.batches[batch] = RankBatch(self._model, contexts, self.device, sampled)
            case commands.Advance(batch, tokens):
                self.batches[batch].advance(tokens)
            case commands.Extend(batch, rows):
                self.batches[batch].extend(rows)
            case commands.Keep(batch, []):
                del self.batches[batch]
            case commands.Keep(batch, rows):
                self.batches[batch].keep(rows)
            case commands.Merge(batch, other):
                self.batches[batch].merge(self.batches.pop(other))
            case commands.Attach(address, replica, timeout_s):
                self._together(lambda: self.weights.attach(address, replica, timeout_s))
            case commands.Commit(version):
                self.weights.commit(version)
            case commands.Inspect():
                self.weights.inspect(command)
            case commands.ReleaseWeights():
                self._together(self.weights.release)
            case commands.RestoreWeights():
                try:
                    self._together(self.weights.restore)
                except Exception:  # ranks must agree on whether they have their memory, or a commit would hang
                    self.weights.release()
                    raise


@announcing_failure()
def main() -> None:
    logging.basicConfig(level=logging.INFO)
    spec, index, rendezvous = EngineSpec.model_validate_json(sys.argv[1]), int(sys.argv[2]), sys.argv[3]
    rank, decoder = Rank(spec, index, rendezvous), msgspec.json.Decoder(commands.Command)
    for command in map(decoder.decode, sys.stdin.buffer):
        if isinstance(command, commands.Attach | commands.Commit | commands.ReleaseWeights | commands.RestoreWeights):
            try:
                rank.execute(command)
            except Exception:  # rank 0 has raised too, and tells the controller
                log.exception("%s failed on rank %d", type(command).__name__, index)
        else:
            with torch.inference_mode():
                rank.execute(command)


if __name__ == "__main__":
    main()

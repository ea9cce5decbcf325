"""The host memory that an FSDP2 rank needs to load and to save a MoE, on a CPU.

    python -m benchmarks.loading [--ranks 1 2 4] [--layers 16] [--lora-rank 0]

The model is a random Qwen3-MoE, stored in bfloat16 with a tensor for each expert. A figure is the largest rise of any
rank's private memory, read every 2 ms. Pages of the folder that a rank maps are the kernel's cache, which the ranks of
a host share, and are counted only in the resident figure.
"""

import argparse
import ctypes
import re
import tempfile
import threading
from pathlib import Path

import torch
import torch.distributed as dist
import transformers
from safetensors.torch import load_file

from pitstop.messages import TrainerSpec
from pitstop.trainers.fsdp.learner import FsdpLearner
from tests.support.cluster import config_for
from tests.support.tensors import assert_same_bits

SIZES = {"vocab_size": 4096, "hidden_size": 512, "num_attention_heads": 8, "num_key_value_heads": 2, "head_dim": 64}


def write_model(folder, layers, experts):
    config = transformers.Qwen3MoeConfig(
        num_hidden_layers=layers, num_experts=experts, num_experts_per_tok=2, moe_intermediate_size=384, **SIZES
    )
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.save_pretrained(folder, max_shard_size="50MB")
    print(f"{folder.name}: {model.num_parameters() / 1e6:.0f}M parameters, {model.num_parameters() / 2**19:.0f} MiB")


def status_mib(field):
    return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def measured(action):
    """Returns the action's result, and the largest rise of any rank's private and of its resident memory, in MiB."""
    dist.barrier()
    ctypes.CDLL(None).malloc_trim(0)  # or the action could use freed memory uncounted
    Path("/proc/self/clear_refs").write_text("5")  # resets the resident peak
    private, resident, done = [status_mib("RssAnon")], status_mib("VmRSS"), threading.Event()

    def watch():
        while not done.wait(0.002):
            private.append(status_mib("RssAnon"))

    (watcher := threading.Thread(target=watch, daemon=True)).start()
    result = action()
    done.set()
    watcher.join()
    rises = torch.tensor([max(*private, status_mib("RssAnon")) - private[0], status_mib("VmHWM") - resident])
    dist.all_reduce(rises, dist.ReduceOp.MAX)
    return result, rises.tolist()


def learner_for(folder, lora_rank):
    config = config_for(str(folder), dtype="bfloat16", trainer={"ranks": dist.get_world_size(), "lora_rank": lora_rank})
    spec = TrainerSpec(config=config, model=str(folder), rank=dist.get_rank(), gpu=None, rendezvous="", host="")
    return FsdpLearner(spec, torch.device("cpu"))


def tensors_in(folder):
    return {name: tensor for file in folder.glob("*.safetensors") for name, tensor in load_file(file).items()}


def on_rank(rank, ranks, root, lora_rank):
    dist.init_process_group("gloo", f"file://{root}/meeting-{ranks}", rank=rank, world_size=ranks)
    learner_for(root / "warm-up", lora_rank).save(str(root / f"warmed-{ranks}"))  # so that imports are not counted
    learner, (load_mib, resident_mib) = measured(lambda: learner_for(root / "model", lora_rank))
    _, (save_mib, _) = measured(lambda: learner.save(str(root / f"saved-{ranks}")))
    _, (copy_mib, _) = measured(learner.export)
    if rank == 0:
        assert_same_bits(tensors_in(root / f"saved-{ranks}"), tensors_in(root / "model"))
        print(
            f"{ranks} ranks: loading {load_mib:.0f} MiB ({resident_mib:.0f} resident), saving {save_mib:.0f} MiB more, "
            f"a checkpoint's copy of the model {copy_mib:.0f} MiB more",
            flush=True,
        )
    dist.barrier()
    dist.destroy_process_group()


def write_models(_, root, layers):
    write_model(root / "warm-up", 1, 4)
    write_model(root / "model", layers, 24)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, nargs="+", default=[1, 2, 4])
    parser.add_argument("--layers", type=int, default=16)
    parser.add_argument("--lora-rank", type=int, default=0)
    options = parser.parse_args()
    torch.set_num_threads(1)
    transformers.logging.disable_progress_bar()
    with tempfile.TemporaryDirectory() as name:
        # In a process of its own, so that the ranks inherit nothing of it.
        torch.multiprocessing.start_processes(write_models, (Path(name), options.layers), start_method="fork")
        for ranks in options.ranks:
            torch.multiprocessing.start_processes(
                on_rank, (ranks, Path(name), options.lora_rank), ranks, start_method="fork"
            )


if __name__ == "__main__":
    main()

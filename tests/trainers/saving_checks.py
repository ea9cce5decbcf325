"""What each rank of test_saving.py runs: it trains a step, saves, and compares the folder with its source."""

import json
import re
import shutil
from pathlib import Path

import torch
import torch.distributed as dist
import transformers

from pitstop.messages import TrainerSpec
from pitstop.trainers.micro_batch import MicroBatch
from tests.support import sources
from tests.support.cluster import config_for
from tests.support.examples import accumulate_share, episodes, examples_from
from tests.support.models import load, logprobs_of
from tests.support.ranks import serve_cases
from tests.support.tensors import assert_same_bits

UNTRAINED = re.compile(r"visual\.|vision_tower\.|multi_modal_projector\.|^mtp\.|layers\.2\.|\.attn\.bias$|inv_freq$")


def learner_for(config, device, role="policy"):
    spec = TrainerSpec(config=config, model=config.model, rank=0, gpu=None, rendezvous="", host="")
    if config.trainer.backend == "fsdp":
        from pitstop.trainers.fsdp.learner import FsdpLearner

        return FsdpLearner(spec, device, role)
    from megatron.core import parallel_state

    from pitstop.trainers.megatron.learner import MegatronLearner

    parallel_state.destroy_model_parallel()
    return MegatronLearner(spec, device, role)


def side_files(folder):
    paths = (path for path in folder.rglob("*") if path.is_file() and not re.match(r"(pytorch_)?model[.-]", path.name))
    return {str(path.relative_to(folder)): path.read_bytes() for path in paths}


def check(out, device, source, dtype, **trainer):
    source, started_from, saved = Path(source), out / "source", out / "saved"
    if dist.get_rank() == 0:
        shutil.copytree(source, started_from)
    dist.barrier()
    trainer |= {"ranks": dist.get_world_size(), "weight_decay": 0.1}
    config = config_for(str(started_from), dtype=dtype, trainer=trainer)
    learner = learner_for(config, device)
    dist.barrier()
    if dist.get_rank() == 0:
        shutil.rmtree(started_from)

    examples = examples_from([(prompt, tokens, [0.0] * len(tokens), a) for prompt, tokens, a in episodes()])
    shares = config.trainer.ranks // (config.trainer.tp * config.trainer.pp)
    accumulate_share(learner, examples, learner.place.data_rank, shares, 1000, device)
    assert learner.optim_step(1e-2) > 0
    learner.save(str(saved))
    dist.barrier()

    before = sources.tensors_in(source)
    after = sources.tensors_in(saved)
    assert {name: t.shape for name, t in after.items()} == {name: t.shape for name, t in before.items()}
    untrained = list(filter(UNTRAINED.search, before))
    assert_same_bits({name: after[name] for name in untrained}, {name: before[name] for name in untrained})
    assert {after[name].dtype for name in before.keys() - untrained} == {getattr(torch, dtype)}
    if not config.trainer.lora_rank:
        matrices = [name for name in before.keys() - untrained if before[name].ndim > 1 and "experts" not in name]
        assert not [name for name in matrices if torch.equal(after[name], before[name].to(after[name].dtype))]

    files, expected = side_files(saved), side_files(source)
    adapter = {name for name in files if name.startswith("adapter/")}
    assert bool(adapter) == bool(config.trainer.lora_rank)
    assert files.keys() - adapter == expected.keys() - set(sources.NOT_SIDE_FILES)
    assert all(files[name] == expected[name] for name in files.keys() - adapter - {"config.json"})
    in_our_dtype = json.loads(re.sub(r'dtype": "\w+"', f'dtype": "{dtype}"', expected["config.json"].decode()))
    assert json.loads(files["config.json"]) == in_our_dtype
    assert transformers.AutoModelForCausalLM.from_pretrained(saved).dtype == getattr(torch, dtype)

    prompt, tokens, _ = episodes()[0]
    for ours in learner.forward([MicroBatch.of(examples[0].segments, device, learner.packing)]):
        gap, moved = ((ours - logprobs_of(load(each), prompt, tokens)).abs().mean() for each in (saved, source))
        assert gap < (1e-4 if dtype == "float32" else 0.1) and moved > 5 * gap, (gap, moved)


if __name__ == "__main__":
    serve_cases(check)

"""The FSDP2 trainer's ranks get, box by box, the model that transformers would load whole."""

import json
import sys
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import transformers
from safetensors.torch import load_file, save_file

from pitstop.errors import InputError
from pitstop.models.huggingface import load_model
from pitstop.trainers.fsdp import learner as fsdp
from pitstop.trainers.fsdp.loading import Loader
from tests.support import sources
from tests.support.cluster import config_for
from tests.support.models import random_model, save_model
from tests.support.ranks import run_cases, serve_cases
from tests.support.tensors import assert_same_bits
from tests.trainers.saving_checks import learner_for


def edit(folder, change):
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    change(tensors)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def head_that_differs(folder):
    """Its config ties the head, but transformers keeps the two apart."""
    sources.tied_with_head(folder)
    edit(folder, lambda tensors: tensors["lm_head.weight"][-1, -1].add_(1))


def head_alone(folder):
    sources.tied_with_head(folder)
    edit(folder, lambda tensors: tensors.pop("model.embed_tokens.weight"))


def wider_than_its_config(folder):
    random_model("mixtral").save_pretrained(folder)
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"dtype": "bfloat16"}))


def stored_buffers(folder):
    """Its routers have a bias that is a buffer."""
    sizes = {"vocab_size": 259, "hidden_size": 64, "intermediate_size": 64, "moe_intermediate_size": 16}
    sizes |= {"num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16}
    config = transformers.Glm4MoeConfig(n_routed_experts=4, num_experts_per_tok=2, **sizes)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.model.layers[1].mlp.gate.e_score_correction_bias.normal_()
    model.save_pretrained(folder)


def fused_in_the_folder(folder):
    """transformers splits its stored projections."""
    sizes = {"vocab_size": 259, "hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 4, "head_dim": 16}
    config = transformers.AutoConfig.for_model("hrm_text", num_hidden_layers=1, **sizes)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)


IN_BOXES = [sources.qwen3_5, sources.qwen3_5_moe, sources.gemma3, sources.gemma3_with_head, sources.llama4]
IN_BOXES += [sources.gpt2, sources.tied_with_head, sources.experts_with_mtp, sources.pickled]
IN_BOXES += [head_that_differs, head_alone, wider_than_its_config, stored_buffers, sources.unstacked_qwen3_5_moe]
WHOLE = [fused_in_the_folder]


def tensors_of(model):
    found = dict(model.named_parameters(remove_duplicate=False)) | dict(model.named_buffers(remove_duplicate=False))
    return {name: tensor.full_tensor() if hasattr(tensor, "placements") else tensor for name, tensor in found.items()}


@pytest.mark.parametrize("build", IN_BOXES + WHOLE)
def test_a_model_gets_the_values_and_ties_that_transformers_gives_it(build, tmp_path, caplog):
    folder = sources.save_source(tmp_path, build)
    loader, expected = Loader(folder, "auto"), load_model(folder, "auto")
    assert all(parameter.is_meta for parameter in loader.model.parameters())
    assert ("into host memory" in caplog.text) == (build in WHOLE)
    assert dict(loader.model.named_parameters()).keys() == dict(expected.named_parameters()).keys()
    loader.fill(loader.model, torch.device("cpu"))
    assert_same_bits(tensors_of(loader.model), tensors_of(expected))


def test_a_folder_that_lacks_a_tensor_is_refused(tmp_path):
    save_model(tmp_path)
    edit(tmp_path, lambda tensors: tensors.pop("model.norm.weight"))
    with pytest.raises(InputError, match=r"lack 1 tensors, among them model\.norm\.weight"):
        Loader(str(tmp_path), "auto")


def check(out, device, folder):
    """Each role holds the stored values in its own dtype, and the policy saves them as they were."""
    config = config_for(folder, dtype="bfloat16", trainer={"ranks": dist.get_world_size()})
    plain = load_model(folder, "auto")
    for role in ("policy", "value", "reference"):
        with mock.patch.object(fsdp, "dither"):
            learner = learner_for(config, device, role)
        ours, theirs = (
            (learner._network.decoder, plain.get_decoder()) if role == "value" else (learner._network.model, plain)
        )
        assert dict(ours.named_parameters()).keys() == dict(theirs.named_parameters()).keys()
        expected = tensors_of(theirs)
        dtype = torch.bfloat16 if role == "reference" else torch.float32
        expected |= {name: t.to(dtype) for name, t in expected.items() if isinstance(t, torch.nn.Parameter)}
        assert_same_bits({name: tensor.cpu() for name, tensor in tensors_of(ours).items()}, expected)
        if role == "policy":
            learner.save(str(out / "saved"))
            dist.barrier()
            saved, source = (
                {name: tensor.bfloat16() for name, tensor in tensors_of(model).items()}
                for model in (load_model(str(out / "saved"), "auto"), plain)
            )
            assert_same_bits(saved, source)


@pytest.mark.slow
@pytest.mark.parametrize(("ranks", "device"), [(3, "cpu"), pytest.param(1, "cuda", marks=pytest.mark.gpu)])
def test_each_rank_of_each_role_loads_its_own_rows(ranks, device, tmp_path, pytestconfig):
    """Three ranks leave some with fewer rows than others, and one with no experts."""
    builds = [sources.experts_with_mtp, head_alone, stored_buffers]
    if pytestconfig.getoption("--all") or device == "cuda":
        builds += [sources.gemma3_with_head, fused_in_the_folder]
    cases = {
        each.__name__: {"folder": sources.save_source(tmp_path / "sources" / each.__name__, each)} for each in builds
    }
    failures = run_cases(sys.executable, __name__, ranks, device, cases, tmp_path)
    assert not any(failures.values()), next(filter(None, failures.values()))


if __name__ == "__main__":
    serve_cases(check)

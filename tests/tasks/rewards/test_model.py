import json
import shutil
from pathlib import Path

import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

from pitstop.config.load import load_config
from pitstop.errors import RewardError
from pitstop.tasks.rewards.conventions import TrlLog
from pitstop.tasks.rewards.model import RewardModel, RewardModelInfo, _passes
from tests.support.cluster import config_for
from tests.support.models import EOS, byte_tokenizer, save_reward_model
from tests.tasks.rewards.test_rewards import CHAT, TASK, brief_pauses, scored, totals  # noqa: F401

REPLIES = ["seven", "", "a much longer reply than the others", "7", "ends with <pad>", "eight"]
PROMPT = [{"role": "user", "content": "What?"}]


def said(text):
    return [{"role": "assistant", "content": text}]


def batched(folder, replies=REPLIES, gpus=0, **settings):
    model = RewardModel(RewardModelInfo.of(folder, config_for("unused", reward_model=settings), gpus))
    return model([PROMPT] * len(replies), list(map(said, replies)), TrlLog(len(replies)).arguments["log_extra"])


def alone(folder, encode=lambda tokenizer, reply: tokenizer.apply_chat_template(PROMPT + said(reply)), replies=REPLIES):
    """The reference: plain transformers, with one text in each pass."""
    model = transformers.AutoModelForSequenceClassification.from_pretrained(folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    inputs = [{name: torch.tensor([ids]) for name, ids in encode(tokenizer, reply).items()} for reply in replies]
    return torch.cat([model(**each).logits for each in inputs]).detach()


def near(logits, within=1e-5):
    return pytest.approx(logits.flatten().tolist(), abs=within)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_reward_model(tmp_path_factory.mktemp("reward") / "scorer-0.1B", max_position_embeddings=64)


@pytest.mark.parametrize(("family", "pad"), [("llama", None), ("qwen3", 256), ("qwen3", EOS), ("gpt2", None)])
def test_scores_equal_plain_transformers_whatever_the_batch(tmp_path, family, pad):
    folder = save_reward_model(tmp_path, family, pad_token_id=pad)
    expected = alone(folder)
    assert expected.std() > 0.01
    for tokens in (1, 64, 8192):
        assert batched(folder, batch_tokens=tokens) == near(expected)


@pytest.mark.parametrize(
    ("family", "sizes"),
    [
        ("bert", {"hidden_size": 16, "num_attention_heads": 2, "num_hidden_layers": 1, "intermediate_size": 16}),
        ("xlnet", {"d_model": 16, "n_head": 2, "n_layer": 1, "d_inner": 16}),  # it reads the last position
    ],
)
def test_an_encoder_gets_a_pair_and_a_label_has_its_probability(tmp_path, family, sizes):
    letters = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *"abcdefghijklmnopqrstuvwxyz7?"]
    vocabulary = {token: index for index, token in enumerate([*letters, *(f"##{each}" for each in letters[5:])])}
    transformers.BertTokenizer(vocab=vocabulary).save_pretrained(tmp_path)
    sizes |= {"vocab_size": len(vocabulary), "initializer_range": 0.5, "id2label": {0: "BAD", 1: "GOOD"}}
    config = transformers.AutoConfig.for_model(family, **sizes)
    transformers.AutoModelForSequenceClassification.from_config(config).save_pretrained(tmp_path)
    expected = alone(tmp_path, lambda tokenizer, reply: tokenizer("What?", reply)).softmax(-1)[:, 1]
    assert batched(str(tmp_path), label="GOOD") == near(expected)
    with pytest.raises(RewardError, match=r"set reward_model.label to one of \['BAD', 'GOOD'\]"):
        batched(str(tmp_path))


def test_scores_equal_those_of_trls_trainer(tmp_path, model_folder):
    import datasets
    import trl

    folder = save_reward_model(tmp_path / "scorer", pad_token_id=256)
    tokenizer = byte_tokenizer()
    tokenizer.pad_token = "<pad>"
    tokenizer.save_pretrained(folder)
    rows = [{"prompt": PROMPT}] * len(REPLIES)
    arguments = trl.GRPOConfig(str(tmp_path), use_cpu=True, bf16=False, report_to="none")
    trainer = trl.GRPOTrainer(model_folder(), folder, arguments, datasets.Dataset.from_list(rows))
    expected = trainer._calculate_rewards(rows, [PROMPT] * len(rows), list(map(said, REPLIES)), [[]] * len(rows))
    assert batched(folder) == near(expected)


def test_in_a_run_only_the_episode_that_is_too_long_fails(folder):
    episodes = scored([folder], ["seven", "x" * 64, "7"], [TASK])
    assert [episodes[0].rewards["scorer-0.1B"], episodes[2].reward] == near(alone(folder, replies=["seven", "7"]))
    assert "has 77 tokens, and the model reads up to 64" in episodes[1].error


@pytest.mark.parametrize(("side", "kept"), [("start", slice(-64, None)), ("end", slice(64))])
def test_on_request_a_long_episode_is_cut_and_counted(folder, side, kept):
    replies = ["seven", "abcdefgh" * 8]
    episodes = scored([folder], replies, [CHAT], sections={"reward_model": {"truncate": side}})

    def cut(tokenizer, reply):
        return {name: ids[kept] for name, ids in tokenizer.apply_chat_template(PROMPT + said(reply)).items()}

    assert [each.reward for each in episodes] == near(alone(folder, cut, replies))
    assert [each.rewards["scorer-0.1B/truncated"] for each in episodes] == [0, 1]


def test_what_is_no_reward_model_is_refused(folder, model_folder, tmp_path):
    with pytest.raises(RewardError, match="is a LlamaForCausalLM, and not a model for sequence classification"):
        batched(model_folder())
    with pytest.raises(RewardError, match="is not a folder with a config"):
        batched(str(tmp_path))
    with pytest.raises(RewardError, match="is not a folder here, and the hub did not give it"):
        batched("nobody/nothing")
    with pytest.raises(RewardError, match="cuda:1, and the controller's machine has 1 GPUs"):
        batched(folder, gpus=1, device="cuda:1")
    headless = shutil.copytree(folder, tmp_path / "headless")
    shutil.copy(Path(model_folder()) / "model.safetensors", headless)
    with pytest.raises(RewardError, match=r"has no weights for score\.weight"):
        totals([str(headless)])


def test_the_device_is_the_last_gpu_unless_the_run_is_on_cpus(folder):
    info = RewardModelInfo.of(folder, config_for("unused", device="auto"), gpus=4)
    assert str(info) == f"{folder}, float32 on cuda:3; an episode of over 64 tokens fails"
    assert RewardModelInfo.of(folder, config_for("unused", device="cpu"), gpus=4).device == "cpu"


def test_a_folder_is_relative_to_the_config_and_a_hub_name_stays(tmp_path):
    (tmp_path / "models/scorer").mkdir(parents=True)
    (tmp_path / "math").mkdir()
    given = ["models/scorer", "./other", "owner/name", "math", "regex:a/b"]
    (tmp_path / "run.toml").write_text(f"model = 'm'\ndata.train = 't'\nreward.functions = {json.dumps(given)}")
    found = load_config(tmp_path / "run.toml").reward.functions
    assert found == [f"{tmp_path}/models/scorer", f"{tmp_path}/other", *given[2:]]


@given(st.lists(st.integers(1, 50), min_size=1), st.integers(0, 200), st.booleans())
def test_each_text_is_in_one_pass_and_no_pass_of_several_is_too_large(lengths, tokens, pads):
    passes = list(_passes(lengths, tokens, pads))
    assert sorted(index for each in passes for index in each) == list(range(len(lengths)))
    for widths in ([lengths[index] for index in each] for each in passes):
        assert (len(widths) == 1 or len(widths) * max(widths) <= tokens) and (pads or len(set(widths)) == 1)

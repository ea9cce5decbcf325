import re

import pytest

from pitstop.config_file import KEYS, load_config
from pitstop.errors import InputError
from tests.support.cluster import ROOT

MINIMAL = 'model = "org/name"\n[data]\ntrain = "tasks.jsonl"\n'


@pytest.fixture
def load(tmp_path, monkeypatch):
    (tmp_path / "configs").mkdir()
    monkeypatch.chdir(tmp_path)

    def load(text=MINIMAL, *overrides):
        (tmp_path / "configs/run.toml").write_bytes(text.encode())
        return load_config(tmp_path / "configs/run.toml", overrides)

    return load


def test_paths_are_relative_to_the_file_and_in_overrides_to_the_current_folder(load, tmp_path):
    text = MINIMAL + '[reward]\nfunctions = ["math", "r.py:f"]\n[engine]\npython = "../env/bin/python"'
    config = load(text, "data.eval=held.jsonl")
    assert (config.data.train, config.data.eval) == (f"{tmp_path}/configs/tasks.jsonl", f"{tmp_path}/held.jsonl")
    assert config.reward.functions == ["math", f"{tmp_path}/configs/r.py:f"]
    assert (config.model, config.engine.python) == ("org/name", f"{tmp_path}/env/bin/python")
    assert config.out == f"{tmp_path}/runs/run"


@pytest.mark.parametrize(
    ("override", "expected"),
    [
        ("trainer.lr=1e-5", 1e-5),
        ("trainer.lr=0", 0),
        ("trainer.lr=.5", 0.5),
        ("trainer.gradient_checkpointing=true", True),
        ("trainer.gradient_checkpointing=True", True),
        ("trainer.betas=[0.8, 0.9]", [0.8, 0.9]),
        ("trainer.betas=0.8,0.9", [0.8, 0.9]),
        ("data.system=42", "42"),
        ("data.system=", ""),
        ("data.system=Say x = 1 # now", "Say x = 1 # now"),
        ('data.system="quoted"', "quoted"),
        ("data.prompt_column=2024", "2024"),
        ("refit.delta=off", "off"),
        ("reward.functions=math", ["math"]),
        ('reward.functions=["math"]', ["math"]),
        ("engine.urls=[http://a:1, http://b:2]", ["http://a:1", "http://b:2"]),
    ],
)
def test_overrides_are_read_as_people_type_them(load, override, expected):
    section, key = override.partition("=")[0].split(".")
    assert getattr(getattr(load(MINIMAL, override), section), key) == expected


def test_an_override_adds_to_the_engines_args(load):
    assert load(MINIMAL + "[engine.args]\na = 1", "engine.args.b=x").engine.args == {"a": 1, "b": "x"}


def test_a_file_saved_on_windows_reads_the_same(load):
    assert load("\ufeff" + MINIMAL.replace("\n", "\r\n")) == load(MINIMAL)


@pytest.mark.parametrize(
    ("text", "override", "message"),
    [
        (MINIMAL + "[rollout]\nsampels = 2", "seed=0", "unknown key rollout.sampels; did you mean rollout.samples"),
        (MINIMAL + "steps = 2", "seed=0", "unknown key data.steps; did you mean steps"),
        (MINIMAL + "[trainr]", "seed=0", "unknown key trainr; did you mean trainer"),
        (MINIMAL, "lr=1", "did you mean trainer.lr"),
        (MINIMAL, "engine=sglang", "engine is a section; its keys are engine.backend"),
        (MINIMAL, "rollout.mode=sync", "no in-process rollout mode"),
        (MINIMAL, "engine.backend=in-process", "no in-process rollout mode"),
        (MINIMAL, "steps", "write key=value"),
        (MINIMAL, "steps=many", "steps = 'many': should be a valid integer"),
        (MINIMAL, "trainer.lr=nan", "trainer.lr = nan"),
        (MINIMAL, "rollout.samples=1", "rollout.samples = 1: should be greater than or equal to 2"),
        ('model = "m"', "seed=0", "data.train is required"),
        ("model = m", "seed=0", r"not valid TOML.*line 1"),
        ("#" * 2**21, "seed=0", "larger than 1 MiB"),
    ],
    ids=lambda value: value[-24:],
)
def test_a_bad_config_names_the_cause(load, text, override, message):
    with pytest.raises(InputError, match=message):
        load(text, override)


@pytest.mark.parametrize("path", sorted(ROOT.glob("examples/*.toml")), ids=lambda path: path.name)
def test_every_example_loads(path):
    assert load_config(path).out == str(ROOT / "runs" / path.stem)


def test_the_manual_lists_every_key_and_no_other():
    assert re.findall(r"^\| `([\w.]+)` \|", (ROOT / "docs/config.md").read_text(), re.MULTILINE) == list(KEYS)

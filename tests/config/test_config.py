import re
import runpy
import tomllib
from pathlib import Path

import pytest

from pitstop.config.load import KEYS, config_from_dict, load_config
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


def test_named_sets_are_added_replaced_and_removed_on_the_command_line(load, tmp_path):
    text, there = MINIMAL + 'eval = { a = "a.jsonl", "b.1" = ["b.jsonl", "hf:b:test"] }', f"{tmp_path}/configs"
    assert load(text).data.eval == {"a": f"{there}/a.jsonl", "b.1": [f"{there}/b.jsonl", "hf:b:test"]}
    changed = load(text, "data.eval.b.1=", "data.eval.c=c.csv,d.csv", "data.eval.a=2024").data.eval
    assert changed == {"a": f"{tmp_path}/2024", "c": [f"{tmp_path}/c.csv", f"{tmp_path}/d.csv"]}
    assert load(text, 'data.eval={ x = "x", y = "gym:y" }').data.eval == {"x": f"{tmp_path}/x", "y": "gym:y"}
    assert load(text, "data.eval=x", "data.eval.y=y").data.eval == {"y": f"{tmp_path}/y"}
    with pytest.raises(InputError, match=r"data\.eval should be text, a list of text, or a table"):
        load(MINIMAL + "eval = { a = 1 }")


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


def test_a_dict_is_read_as_a_file_in_the_current_folder(load, tmp_path):
    settings = {"model": "org/name", "data": {"train": Path("configs/tasks.jsonl")}, "trainer.betas": (0.8, 0.9)}
    assert config_from_dict(settings) == load(MINIMAL, "trainer.betas=0.8,0.9")
    with pytest.raises(InputError, match=r"unknown key rollout\.sampels; did you mean rollout\.samples"):
        config_from_dict(settings | {"rollout": {"sampels": 2}})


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
        (MINIMAL + r'system = "Use \boxed"', "seed=0", "single quotes"),
        (MINIMAL, "steps", "write key=value"),
        (MINIMAL, "steps=many", "steps = 'many': should be a valid integer"),
        (MINIMAL, "trainer.lr=nan", "trainer.lr = nan"),
        (MINIMAL, "rollout.samples=0", "rollout.samples = 0: should be greater than or equal to 1"),
        (MINIMAL, "rollout.min_p=0.1", "rollout.min_p: Pitstop changes sampling only by"),
        ('model = "m"', "seed=0", "data.train is required"),
        ("model = m", "seed=0", r"not valid TOML.*line 1"),
        ("#" * 2**21, "seed=0", "larger than 1 MiB"),
    ],
    ids=lambda value: value[-24:],
)
def test_a_bad_config_names_the_cause(load, text, override, message):
    with pytest.raises(InputError, match=message):
        load(text, override)


@pytest.mark.parametrize("path", sorted(ROOT.glob("examples/**/*.toml")), ids=lambda path: path.name)
def test_every_example_loads(path):
    assert load_config(path).out == str(ROOT / "runs" / path.stem)


@pytest.mark.parametrize("page", [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))], ids=lambda path: path.name)
def test_every_config_in_the_manual_loads(page):
    """A block that shows only a section gets the two keys that are required."""
    for block in re.findall(r"^```toml\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL):
        if "project" not in (settings := tomllib.loads(block)):  # a plugin's pyproject.toml
            config_from_dict({"model": "org/name", "data.train": "tasks.jsonl"} | settings)


def test_the_manual_is_made_from_the_schema():
    script = runpy.run_path(str(ROOT / "docs/config.py"))
    page = (ROOT / "docs/config.md").read_text()
    assert page == script["updated"](page), "run `python docs/config.py`"
    assert re.findall(r"^\| `([\w.]+)` \|", page, re.MULTILINE) == list(KEYS)


def test_a_setting_of_rewards_does_not_turn_math_on_beside_an_environment():
    given = {"model": "m", "data.train": "t", "environment.function": "game:play", "reward.retries": 1}
    assert config_from_dict(given, []).reward.functions == []


@pytest.mark.parametrize(
    ("key", "text", "items"),
    [
        ("stop", "[Result], then", ["[Result], then"]),
        ("stop", r'"\nObservation:"', ["\nObservation:"]),
        ("stop", "42", ["42"]),
        ("stop", '["a", " b"]', ["a", " b"]),
        ("stop", "", []),
        ("stop_tokens", "198", [198]),
        ("stop_tokens", '[198, "198"]', [198, "198"]),
    ],
)
def test_an_override_keeps_a_stop_string_as_it_was_written(key, text, items):
    config = config_from_dict({"model": "m", "data.train": "t"}, [f"rollout.{key}={text}"])
    assert getattr(config.rollout, key) == items


def test_a_stop_string_that_lost_its_backslash_is_refused():
    with pytest.raises(InputError, match=r"rollout.stop = .* where \\boxed was meant"):
        config_from_dict({"model": "m", "data.train": "t"}, [r'rollout.stop=["\boxed{"]'])


@pytest.mark.parametrize("listed", ["a.csv[:5],b.csv[5:]", "[a.csv[:5], b.csv[5:]]"])
def test_a_list_on_the_command_line_may_end_in_a_range_of_rows(load, tmp_path, listed):
    assert load(MINIMAL, f"data.train={listed}").data.train == [f"{tmp_path}/a.csv[:5]", f"{tmp_path}/b.csv[5:]"]

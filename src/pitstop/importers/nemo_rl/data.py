"""Converts NeMo RL's datasets, prompt files and environments."""

import math
import string
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pitstop.importers import shared
from pitstop.importers.rules import RecipeSettings, Values

_FIELDS = {"dataset_name", "data_path", "input_key", "output_key", "subset", "split", "split_validation_size", "seed"}
_FIELDS |= {"repeat", "extract_answer", "prompt_file", "system_prompt_file", "processor", "env_name"}
_TEXT_PROCESSOR = "math_hf_data_processor"
_OPEN_MATH_ROWS = 1_000_000  # in its smallest split
_DAPO = {"DAPOMath17K": "DAPO-Math-17k", "DAPOMathAIME2024": "AIME-2024"}


@dataclass(frozen=True)
class _Dataset:
    """Says where one of NeMo RL's datasets is, and which of its columns NeMo RL reads."""

    sources: tuple[str, ...]
    prompt: str
    answer: str
    held_out: float = 0  # the share, or the number, of its rows that are for validation


def _dataset(entry: Values) -> _Dataset | None:
    split, held_out = entry.get("split"), entry.get("split_validation_size")
    match entry.get("dataset_name") or "ResponseDataset":
        case "OpenMathInstruct-2":
            source = f"hf:nvidia/OpenMathInstruct-2:{split or 'train_1M'}"
            answer = entry.get("output_key") or "expected_answer"
            return _Dataset((source,), "problem", answer, 0.05 if held_out is None else held_out)
        case "DeepScaler":
            return _Dataset(("hf:agentica-org/DeepScaleR-Preview-Dataset:train",), "problem", "answer")
        case name if name in _DAPO:
            return _Dataset((f"hf:BytedTsinghua-SIA/{_DAPO[name]}:train",), "prompt", "reward_model.ground_truth")
        case "gsm8k":
            source = f"hf:openai/gsm8k:{entry.get('subset') or 'main'}:{split or 'train'}"
            return _Dataset((source,), "question", "answer")
        case "AIME2024":
            return _Dataset(("hf:HuggingFaceH4/aime_2024:train",), "problem", "answer")
        case "AIME2025":
            sources = tuple(f"hf:opencompass/AIME2025:AIME2025-{part}:test" for part in ("I", "II"))
            return _Dataset(sources, "question", "answer")
        case "AIME2026":
            return _Dataset(("hf:MathArena/aime_2026:train",), "problem", "answer")
        case "ResponseDataset" if place := entry.get("data_path"):
            on_the_hub = ":".join(filter(None, ["hf", place, entry.get("subset"), split or "train"]))
            is_file = Path(place).suffix in (".json", ".jsonl", ".parquet", ".csv", ".txt") or Path(place).exists()
            source = shared.path("data.train", place) if is_file else on_the_hub
            columns = entry.get("input_key", "input"), entry.get("output_key", "output")
            return _Dataset((source,), *columns, held_out or 0)
    return None


def _entries(settings: RecipeSettings, key: str) -> list[Values]:
    """Returns the datasets under a key, each with what `data.default` adds to it."""
    given = settings[key] if key in settings.given else settings.under(key)
    entries = given if isinstance(given, list) else [given] if given else []
    return [settings.under("data.default") | entry for entry in entries]


def _keys(settings: RecipeSettings, *names: str) -> list[str]:
    """Returns the settings that give these fields of a dataset."""
    places = ("data.default", "data.train", "data.validation")
    lists = [place for place in places if isinstance(settings.given.get(place), list)]
    return [*lists, *(f"{place}.{name}" for place in places for name in names if f"{place}.{name}" in settings.given)]


def _validates(settings: RecipeSettings) -> bool:
    return settings.peek("grpo.val_period") > 0 or any(settings.peek(f"grpo.val_at_{at}") for at in ("start", "end"))


def _used(settings: RecipeSettings) -> tuple[list[Values], list[Values]]:
    return _entries(settings, "data.train"), _entries(settings, "data.validation") if _validates(settings) else []


def _agreed(settings: RecipeSettings, values: list[Any], what: str, *names: str) -> Any:
    if len(set(values)) > 1:
        settings.refuse(_keys(settings, *names), f"datasets that differ in their {what}")
    return values[0] if values else None


def _checked(settings: RecipeSettings, entry: Values) -> _Dataset | None:
    dataset = _dataset(entry)
    if dataset is None:
        reason = "a dataset that only NeMo RL can read; save it as a file"
        settings.refuse(_keys(settings, "dataset_name", "data_path"), reason)
    elif entry.get("processor") not in (None, _TEXT_PROCESSOR):
        settings.refuse(_keys(settings, "processor"), f"a processor other than {_TEXT_PROCESSOR}")
    elif odd := sorted(set(entry) - _FIELDS):
        settings.refuse(_keys(settings, *odd), f"a dataset's {', '.join(odd)}")
    return dataset


def tasks(settings: RecipeSettings) -> Values:
    train, validation = _used(settings)
    entries = train + validation
    if not train:
        settings.refuse("data.train", "a recipe that names no dataset under data.train")
    datasets = [dataset for entry in entries if (dataset := _checked(settings, entry))]
    if not train or len(datasets) < len(entries):
        return {}
    if any(entry.get("repeat", 1) != 1 for entry in train):
        settings.refuse(_keys(settings, "repeat"), "repeating a dataset in training")
    columns = [(each.prompt, each.answer) for each in datasets]
    column, answer = _agreed(settings, columns, "columns", "dataset_name", "input_key", "output_key")
    prompt, system = (
        _text(settings, name, _agreed(settings, [entry.get(name) for entry in entries], "prompts", name))
        for name in ("prompt_file", "system_prompt_file")
    )
    if prompt and train[0].get("dataset_name") in _DAPO:
        settings.refuse(_keys(settings, "prompt_file"), "a prompt file around prompts that are messages")
    return {
        "data.train": [
            source + _slices(each.held_out)[0] for each in datasets[: len(train)] for source in each.sources
        ],
        "data.prompt_column": None if prompt else column,
        "data.prompt_template": prompt and as_template(prompt, column),
        "data.answer_column": answer,
        "data.system": system,
    }


def _slices(held_out: float) -> tuple[str, str]:
    """Returns the rows of a source that are for training, and those for validation."""
    if not held_out:
        return "", ""
    edge = f"-{int(held_out)}" if held_out >= 1 else f"{100 - math.ceil(round(held_out * 100, 6))}%"
    return f"[:{edge}]", f"[{edge}:]"


def _text(settings: RecipeSettings, name: str, file: str | None) -> str | None:
    try:
        return (file and Path(file).read_text(encoding="utf-8")) or None
    except (OSError, UnicodeDecodeError):
        settings.refuse(_keys(settings, name), "a file that cannot be read, from here or from above the recipe")
        return None


def as_template(prompt: str, column: str) -> str:
    """Turns text for `str.format`, whose one argument is the problem, into a `data.prompt_template`."""
    parts = []
    for literal, field, spec, conversion in string.Formatter().parse(prompt):
        if field not in (None, "", "0") or spec or conversion:
            raise ValueError(f"the prompt has the field {{{field}}}, and only {{}} is filled")
        parts += [literal.replace("{", "{{").replace("}", "}}"), "" if field is None else f"{{{column}}}"]
    return "".join(parts)


def validation(settings: RecipeSettings) -> Values:
    if not _validates(settings):
        return {}
    sets, repeat = _validation_sets(settings)
    if not sets:
        return {}
    at_start, at_end, first = (settings[f"grpo.val_{name}"] for name in ("at_start", "at_end", "start_at"))
    if not (at_start and at_end) or first > 0:
        settings.differs("The model is evaluated from the start, and after the last step too.")
    temperature, top_p, top_k = (_for_validation(settings, name) for name in ("temperature", "top_p", "top_k"))
    return {
        "data.eval": sets,
        "eval.every": max(settings["grpo.val_period"], 0),
        "eval.samples": repeat * settings["grpo.val_num_generations_per_prompt"] if temperature else 1,
        "eval.temperature": float(temperature),
        **(shared.truncation(settings, "eval", top_p, top_k) if temperature else {}),
        "eval.keep_best": _best(settings),
    }


def _validation_sets(settings: RecipeSettings) -> tuple[dict[str, list[str]], int]:
    """Returns the sources of each set, and how often NeMo RL repeats a task. It takes whole batches, up to a limit."""
    train, entries = _used(settings)
    batch, most = settings["grpo.val_batch_size"], settings["grpo.max_val_samples"]
    limit = most // batch * batch if batch and most else 0
    held = [(entry, each) for entry in train if (each := _dataset(entry)) and each.held_out]
    whole = [(entry, each) for entry in entries if (each := _dataset(entry))]
    repeats = [1] * len(held) + [entry.get("repeat", 1) for entry, _ in whole]
    repeat = _agreed(settings, repeats, "repeats", "repeat") or 1
    sets: dict[str, list[str]] = {}
    for entry, dataset in held:
        settings.differs("The last rows of the dataset are held out for validation, and not a random share.")
        is_known = entry.get("dataset_name") == "OpenMathInstruct-2" and dataset.held_out < 1
        is_cut = 0 < limit <= (dataset.held_out * _OPEN_MATH_ROWS if is_known else dataset.held_out)
        if limit and not is_cut:
            settings.differs(f"All the rows that are held out are evaluated, even if there are more than {limit}.")
        part = f"[-{limit}:]" if is_cut else _slices(dataset.held_out)[1]
        sets.setdefault(_name(entry), []).extend(source + part for source in dataset.sources)
    for entry, dataset in whole:
        part = f"[:{limit}]" if limit and repeat == 1 else ""
        sets.setdefault(_name(entry), []).extend(source + part for source in dataset.sources)
    if limit and (len(repeats) > 1 or repeat > 1):
        settings.differs(f"Every set and every repeat is evaluated, even if together they exceed {limit} samples.")
    return sets, repeat


def _name(entry: Values) -> str:
    name = entry.get("dataset_name") or "ResponseDataset"
    return Path(entry["data_path"]).stem if name == "ResponseDataset" else name


def _for_validation(settings: RecipeSettings, name: str) -> Any:
    key = f"policy.generation.val_{name}"
    return settings[key if key in settings.given else f"policy.generation.{name}"]


def _best(settings: RecipeSettings) -> str | None:
    if not (settings["checkpointing.enabled"] and settings["checkpointing.metric_name"]):
        return None
    if settings["checkpointing.metric_name"] == "val:accuracy" and settings["checkpointing.higher_is_better"]:
        settings.differs("The newest checkpoints are kept, and the one best model in best/.")
        return "reward/mean"
    settings.differs("The newest checkpoints are kept, and not the best. See eval.keep_best.")
    return None


def reward(settings: RecipeSettings) -> Values:
    train, validation = _used(settings)
    name = _agreed(settings, [each.get("env_name", "math") for each in train + validation], "environments", "env_name")
    if name == "reward_model":
        settings.choice("env.reward_model.reward_model_cfg.reward_model_type", {"bradley_terry": None})
        if not settings["env.reward_model.model_name"]:
            settings.refuse("env.reward_model.model_name", "the reward model is not named")
        settings.differs("The reward model runs in one process on the controller's machine.")
        return {"reward.functions": [shared.path("model", settings["env.reward_model.model_name"])]}
    if name not in ("math", None):
        settings.refuse(_keys(settings, "env_name"), "an environment other than math; see docs/rewards.md")
        return {}
    verifiers = {"hf_math_verify": "math-verify does", "dapo_math_verify": "DAPO does, only after `Answer:`"}
    verifier = settings.choice("env.math.math_verify_impl", verifiers)
    settings.differs(f"The reward `math` finds a reply's final answer by its own rules, and not as {verifier}.")
    return {"reward.functions": ["math"]}

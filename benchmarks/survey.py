"""Counts the recipes of a survey that a config can express, and says what stops the others.

    python benchmarks/survey.py SURVEY.csv

Each row of the survey is a recipe, with its `path`, its `model`, and its `blockers`: the features that it needs beyond
plain GRPO, separated by semicolons. A feature counts if Pitstop has settings for it, or the family. Some labels cover
more than Pitstop has, so a second count also leaves out the recipes whose path or model shows such a thing.
"""

import csv
import re
import sys
from collections import Counter
from pathlib import Path

from pitstop.config.load import KEYS

SETTINGS = {
    "periodic eval": "eval.every",
    "sampled eval": "eval.samples",
    "dual clip (explicit)": "algorithm.dual_clip",
    "off-policy mask": "algorithm.importance",
    "overlong filtering": "algorithm.mask_truncated",
    "entropy bonus": "algorithm.entropy",
    "template kwargs": "data.template_args",
    "train top_p/top_k": "rollout.top_p",
    "stop strings": "rollout.stop",
    "env ecosystem/agent": "environment.agent",
    "context parallel": "trainer.cp",
    "engine EP/DP": "engine.ep",
    "quantised rollout": "engine.quantization",
    "images/audio": "data.images",
    "routing replay": "trainer.routing_replay",
    "LoRA on MoE": "trainer.lora_experts",
}
FAMILIES = ("Nemotron-H", "MLA", "Qwen3.5", "Gemma", "GLM-4.5", "gpt-oss")
BEYOND = {
    "quantisation other than block FP8": r"int4|nvfp4|mxfp8|kvcache|qat|\bqa[-_]",
    "audio or video": r"omni|audio|video|minicpm_o",
    "a family that has not run": r"gemma-4|minimax|glm-?5|deepseek.v(4|3\.2)|kimi.k2\.?[56]|glm-4\.1v|joyai",
}


def has(feature):
    return SETTINGS.get(feature) in KEYS or feature.startswith(tuple(f"fam: {name}" for name in FAMILIES))


def main():
    with Path(sys.argv[1]).open(newline="", encoding="utf-8-sig") as file:
        recipes = list(csv.DictReader(file))
    lacking = [[each for each in row["blockers"].split("; ") if each and not has(each)] for row in recipes]
    names = [f"{row['path']} {row['model']}".lower() for row in recipes]
    beyond = [[what for what, pattern in BEYOND.items() if re.search(pattern, name)] for name in names]
    strictly = [labelled or named for labelled, named in zip(lacking, beyond, strict=True)]
    for heading, reasons in (("By the survey's labels", lacking), ("By their names too", strictly)):
        print(f"{heading}: {reasons.count([])} of {len(recipes)} ({reasons.count([]) / len(recipes):.1%})")
        for reason, count in Counter(reason for each in reasons for reason in each).most_common():
            print(f"{count:6}  {reason}")


if __name__ == "__main__":
    main()

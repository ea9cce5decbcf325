"""Writes word problems beside this file: a few with a worked solution for SFT, and more with only an answer for RL."""

import json
import random
from pathlib import Path

STORIES = {
    "{name} has {a} {things} and finds {b} more. How many now?": "+",
    "{name} buys {a} {things}, then {b} more. How many in all?": "+",
    "{name} has {a} {things} and loses {b}. How many are left?": "-",
    "{name} needs {a} {things} and has {b}. How many are missing?": "-",
    "{name} has {a} bags of {b} {things}. How many in all?": "*",
    "{name} sells {b} {things} a day for {a} days. How many is that?": "*",
}
NAMES, THINGS = ("Ann", "Ben", "Eva", "Tom", "Sam"), ("pens", "eggs", "cups", "hats", "keys")
FILES = {"solved": 24, "solved-eval": 12, "train": 120, "eval": 48}

if __name__ == "__main__":
    draws = random.Random(0)
    # No two files share a story with the same numbers.
    problems = [(story, a, b) for story in STORIES for a in range(3, 13) for b in range(2, min(a, 10))]
    draws.shuffle(problems)
    for name, count in FILES.items():
        with Path(__file__).with_name(f"{name}.jsonl").open("w") as file:
            for story, a, b in (problems.pop() for _ in range(count)):
                prompt = story.format(name=draws.choice(NAMES), things=draws.choice(THINGS), a=a, b=b)
                sign = STORIES[story]
                answer = {"+": a + b, "-": a - b, "*": a * b}[sign]
                rest = {"completion": f"{a} {sign} {b} = {answer}"} if "solved" in name else {"answer": str(answer)}
                print(json.dumps({"prompt": prompt} | rest), file=file)

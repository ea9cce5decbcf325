"""Writes train.jsonl and eval.jsonl beside this file: sums that are too long for a small model to do unaided."""

import json
import random
from pathlib import Path

FORMS = {
    "What is {a} times {b}?": lambda a, b, c: a * b,
    "What is {a} * {b} - {c}?": lambda a, b, c: a * b - c,
    "Add {a} and {c}, then multiply by {b}. What do you get?": lambda a, b, c: (a + c) * b,
    "A depot has {b} crates of {a} bolts, and {c} loose bolts. How many bolts has it?": lambda a, b, c: a * b + c,
    "What is the remainder when {a} * {c} is divided by {b}?": lambda a, b, c: a * c % b,
}

if __name__ == "__main__":
    draws = random.Random(0)
    for name, count in {"train": 200, "eval": 40}.items():
        with Path(__file__).with_name(f"{name}.jsonl").open("w") as file:
            for _ in range(count):
                question, answer = draws.choice(list(FORMS.items()))
                a, b, c = draws.randint(1000, 99999), draws.randint(101, 999), draws.randint(1000, 99999)
                print(json.dumps({"prompt": question.format(a=a, b=b, c=c), "answer": str(answer(a, b, c))}), file=file)

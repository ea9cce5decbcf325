"""Writes the tasks beside this file: sums that are too long for a small model to do unaided.

Those of short.jsonl have one step, for the smallest models. No two of them have the same numbers.
"""

import itertools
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
SHORT_FORMS = {
    "What is {a} times {b}?": lambda a, b: a * b,
    "Multiply {a} by {b}.": lambda a, b: a * b,
    "What is {a} plus {b}?": lambda a, b: a + b,
}

if __name__ == "__main__":
    draws = random.Random(0)
    for name, count in {"train": 200, "eval": 40}.items():
        with Path(__file__).with_name(f"{name}.jsonl").open("w") as file:
            for _ in range(count):
                question, answer = draws.choice(list(FORMS.items()))
                a, b, c = draws.randint(1000, 99999), draws.randint(101, 999), draws.randint(1000, 99999)
                print(json.dumps({"prompt": question.format(a=a, b=b, c=c), "answer": str(answer(a, b, c))}), file=file)
    with Path(__file__).with_name("short.jsonl").open("w") as file:
        for a, b in draws.sample(list(itertools.combinations(range(12, 100), 2)), 128):
            question, answer = draws.choice(list(SHORT_FORMS.items()))
            print(json.dumps({"prompt": question.format(a=a, b=b), "answer": str(answer(a, b))}), file=file)

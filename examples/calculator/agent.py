"""An agent with a calculator, on the plain `openai` package. It runs against any server that has OpenAI's API.

The model calls the tool in plain text, because the chat template of SmolLM2-135M takes no tools.
"""

import functools
import re

from calculator import calculate
from openai import AsyncOpenAI

OPENING = [
    {"role": "system", "content": "Use the calculator, as in calc(12 * 7)."},
    {"role": "user", "content": "What is 12 times 7?"},
    {"role": "assistant", "content": "calc(12 * 7)"},
    {"role": "user", "content": "84"},
    {"role": "assistant", "content": "84"},
]
TURNS = 2
shared_client = functools.cache(lambda: AsyncOpenAI(api_key="none"))  # making a client takes many milliseconds


async def solve(client, model, question):
    """Returns the model's last reply."""
    messages = [*OPENING, {"role": "user", "content": question}]
    for _ in range(TURNS):
        completion = await client.chat.completions.create(model=model, messages=messages)
        reply = completion.choices[0].message.content or ""
        if not (call := re.search(r"calc\((.*)\)", reply)):
            break
        try:
            result = calculate(call[1])
        except (ValueError, SyntaxError, ZeroDivisionError) as error:
            result = f"Error: {error}"
        messages += [{"role": "assistant", "content": reply}, {"role": "user", "content": result}]
    return reply


async def run(task, base_url, api_key, model):
    """Plays one episode for Pitstop, and returns 1 if the last number in the reply is the answer."""
    reply = await solve(shared_client().with_options(base_url=base_url, api_key=api_key), model, task.prompt)
    return float(re.findall(r"\d+", reply)[-1:] == [task.answer])

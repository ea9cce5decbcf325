"""`pitstop eval` and `pitstop export`."""

import asyncio
import json
import sys
from pathlib import Path
from typing import Annotated

import typer

from pitstop.cli.app import Overrides, app, reported

Step = Annotated[
    int | None, typer.Option(help="Of a run, the checkpoint of this step. By default, its newest weights.")
]


@app.command("eval")
def evaluate(
    target: Annotated[str, typer.Argument(metavar="TARGET", help="A run, a checkpoint, a config or a model.")],
    overrides: Overrides = None,
    step: Step = None,
    greedy: Annotated[bool, typer.Option("--greedy", help="One sample for each task, at temperature 0.")] = False,
    judge: Annotated[str | None, typer.Option(help="The reward that decides a pass. By default, the first.")] = None,
    threshold: Annotated[float, typer.Option(help="The least of that reward that passes.")] = 1.0,
    save: Annotated[Path | None, typer.Option(metavar="FILE", help="A new file for the samples.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the results as JSON.")] = False,
) -> None:
    """Measure a model on held-out tasks: the mean reward and pass@k, with 95% intervals."""
    with reported(), asyncio.Runner() as runner:
        from pitstop.errors import InputError
        from pitstop.run.evaluate import estimates, evaluation_config, judge_of, sample_all
        from pitstop.run.plan import make_plan

        if save and (save.exists() or not save.parent.is_dir()):
            raise InputError(f"--save {save} " + ("already exists" if save.exists() else "is in no folder"))
        plan = make_plan(evaluation_config(target, overrides or [], step), runner.run)
        judge = judge_of(plan, judge)
        for label in ("model", "tasks", "rewards", "engine"):
            print(f"{label:<9} {plan.summary.get(label, 'none')}", file=sys.stderr, flush=True)
        groups = runner.run(sample_all(plan, greedy))
        found = estimates(groups, judge, threshold)
        left_out = len(plan.tasks) - len(groups)
        if as_json:
            counts = {"model": plan.config.model, "tasks": len(groups), "left_out": left_out, "samples": len(groups[0])}
            print(json.dumps(counts | {name: estimate._asdict() for name, estimate in found.items()}))
        else:
            print(f"{len(groups):,} tasks x {len(groups[0])} samples; a pass is {judge} >= {threshold:g}")
            if left_out:
                print(f"{left_out:,} more failed on the engine, and are left out of every figure")
            for name, (value, low, high) in found.items():
                interval = "" if low is None else f"  (95%: {low:.3f} to {high:.3f})"
                print(f"{name:<{max(map(len, found))}} {value:7.3f}{interval}")
        if save:
            rows = (rollout.row(not plan.environment.plain) for group in groups for rollout in group)
            save.write_text("".join(json.dumps(row) + "\n" for row in rows))


@app.command()
def export(
    source: Annotated[Path, typer.Argument(metavar="RUN", help="A run's folder, or one of its checkpoints.")],
    out: Annotated[Path, typer.Argument(metavar="FOLDER", help="New, or empty.")],
    step: Step = None,
) -> None:
    """Write a run's model as a plain Hugging Face folder, with its tokenizer and chat template."""
    with reported():
        from pitstop.run.export import export

        print(f"{export(source, out, step)} is now also in {out}")

"""Shows a run as it goes: a line for each step and, on a terminal, a live panel beneath."""

import time
from collections import Counter
from datetime import timedelta
from typing import Any, Self

from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from pitstop.run_folder import rows_by_set

_PHASES = {"rollout": "cyan", "train": "magenta", "refit": "yellow"}
_SPARKS = "▁▂▃▄▅▆▇█"
_WIDTH = 40
_TIED_STEPS = 3
_SETS = 20  # that get a line after an evaluation


class Progress:
    """Prints a run's messages and steps, and keeps the live panel up to date."""

    def __init__(self, steps: int, console: Console) -> None:
        self._steps, self._console = steps, console
        self._curve: list[float] = []  # of the reward or, where there is none, of the loss
        self._curve_name = "reward"
        self._spent: Counter[str] = Counter()
        self._tied = self._skipped = 0
        self.step = 0  # the last that it has shown
        self._phase, self._since = "start", time.monotonic()
        self._live = Live(get_renderable=self._panel, console=console, transient=True, refresh_per_second=2)

    def __enter__(self) -> Self:
        if self._console.is_terminal:
            self._live.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._live.stop()

    def say(self, line: str, style: str = "") -> None:
        self._console.print(Text(line, style), soft_wrap=True)

    def warn(self, line: str) -> None:
        self.say(line, "yellow")

    def doing(self, phase: str) -> None:
        self._phase, self._since = phase, time.monotonic()

    def evaluated(self, row: dict[str, Any]) -> None:
        when = {0: "before training", self._steps: "after training"}.get(row["step"], f"after step {row['step']}")
        self.say(f"validation {when}, {_validated(row)}  {row['time/eval']:.1f} s", "bold")
        sets = rows_by_set(row)
        for name, part in list(sets.items())[:_SETS]:
            self.say(f"  {name}, {_validated(part)}")
        if len(sets) > _SETS:
            self.say(f"  and {len(sets) - _SETS} more sets, which are in eval.jsonl")

    def stepped(self, row: dict[str, Any]) -> None:
        self.step = row["step"]
        if name := next((name for name in ("reward/mean", "loss") if name in row), None):
            self._curve.append(row[name])
            self._curve_name = name.removesuffix("/mean")
        spent = {phase: row.get(f"time/{phase}", 0) for phase in _PHASES}
        self._spent.update(spent)
        skipped = row.get("updates/skipped", 0)
        self._skipped += skipped
        line = _supervised_step(row) if "epoch" in row else _sampled_step(row, spent)
        self.say(f"step {row['step']:>{len(str(self._steps))}}/{self._steps}  {line}{_throughput(row)}")
        if skipped:
            self.warn(
                f"warning: step {self.step} skipped {skipped} of its updates ({self._skipped} so far), because the "
                "gradient, the loss or the model's outputs were not finite"
            )
        self._tied = self._tied + 1 if row.get("groups/tied") == 1 else 0
        if self._tied == min(_TIED_STEPS, self._steps):
            self.warn("warning: in each group all samples get the same reward, so nothing is being learned")

    def _panel(self) -> RenderableType:
        done, total = len(self._curve), sum(self._spent.values())
        steps_left = max(0, self._steps - self.step)
        left = f", about {timedelta(seconds=round(total / done * steps_left))} left" if done else ""
        grid = Table.grid(padding=(0, 2))
        status = f"{self.step}/{self._steps}  {self._phase} {time.monotonic() - self._since:.0f} s{left}"
        grid.add_row("steps", ProgressBar(self._steps, self.step, width=_WIDTH), status)
        if done and total:
            recent = self._curve[-_WIDTH:]
            low, span = min(recent), (max(recent) - min(recent)) or 1
            sparks = "".join(_SPARKS[round((value - low) / span * (len(_SPARKS) - 1))] for value in recent)
            grid.add_row(self._curve_name, Text(sparks, "green"), f"{recent[-1]:.3f}")
            shares = [(phase, self._spent[phase] / total, colour) for phase, colour in _PHASES.items()]
            bar = Text.assemble(*(("█" * round(share * _WIDTH), colour) for _, share, colour in shares))
            grid.add_row("time", bar, Text.assemble(*((f"{p} {share:.0%}  ", colour) for p, share, colour in shares)))
        return Group("", grid)


def _sampled_step(row: dict[str, Any], spent: dict[str, float]) -> str:
    phases = ", ".join(f"{phase} {seconds:.1f}" for phase, seconds in spent.items())
    stall = f"stall {row['refit/stall_s'] * 1e3:.0f} ms" if "refit/stall_s" in row else "no refit"
    gap = f"gap {row['logprob_gap/mean']:.2g}" if "logprob_gap/mean" in row else "no update"
    return f"{_rewards(row)}  {gap}  {row['time/step']:.1f} s ({phases})  {stall}"


def _supervised_step(row: dict[str, Any]) -> str:
    phases = f"data {row.get('time/rollout', 0):.1f}, train {row.get('time/train', 0):.1f}"
    return f"{_loss(row)}  epoch {row['epoch']:.2f}  {row['time/step']:.1f} s ({phases})"


def _loss(row: dict[str, Any]) -> str:
    if "loss" in row:
        return f"loss {row['loss']:.4f}"
    return "no finite loss" if row["tokens"] else "all rows were left out"


def _throughput(row: dict[str, Any]) -> str:
    rates = {kind: row.get(f"tokens/{kind}_per_s") for kind in ("generated", "trained")}
    parts = ", ".join(f"{rate:,.0f} {kind}" for kind, rate in rates.items() if rate)
    return (f"  tokens/s {parts}" if parts else "") + (f"  MFU {row['mfu']:.0%}" if "mfu" in row else "")


def _validated(row: dict[str, Any]) -> str:
    left_out = f" ({row['left_out']} left out)" if row.get("left_out") else ""
    line = f"{row['tasks']} tasks{left_out}: {_loss(row) if 'tokens' in row else _rewards(row)}"
    passes = [key for key in row if key.startswith("pass@")]
    if len(passes) > 1:  # of a single sample, the rewards say it all
        shown = [*(key for key in row if key.startswith("avg@")), passes[-1]]
        line += "".join(f"  {key} {row[key]:.3f}" for key in shown)
    if cut_off := 1 - row.get("completion/stopped", 1):  # which is often why a score is low
        line += f"  {cut_off:.0%} cut off"
    return line


def _rewards(row: dict[str, Any]) -> str:
    if "reward/mean" not in row:
        return "no reward"
    parts = [f"{key.removeprefix('rewards/')} {value:.2f}" for key, value in row.items() if key.startswith("rewards/")]
    text = f"reward {row['reward/mean']:.3f}"
    if parts:
        text += f" ({', '.join(parts)})"
    if row.get("episode/failed"):
        text += f"  {row['episode/failed']} failed"
    if "kl/teacher" in row:
        text += f"  KL to the teacher {row['kl/teacher']:.3f}"
    return text

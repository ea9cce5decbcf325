"""Writes the tables of docs/migrating.md from the importer's own: `python docs/migrating.py`."""

import re
from collections.abc import Sequence
from pathlib import Path

from pitstop.importers.nemo_rl.table import NEMO_RL
from pitstop.importers.rules import Carry, Framework, Ignore, Refuse
from pitstop.importers.verl.table import VERL

SHOWN = 3  # of a row's keys
PREFIXES = re.compile(r"^(actor_rollout_ref|policy)\.")


def updated(page: str) -> str:
    for framework in (VERL, NEMO_RL):
        start, end = f"<!-- {framework.name} -->\n", f"<!-- end of {framework.name} -->"
        before, _, rest = page.partition(start)
        page = before + start + tables(framework) + end + rest.partition(end)[2]
    return page


def tables(framework: Framework) -> str:
    lines = [f"| {framework.name} | Pitstop |", "|---|---|"]
    for rule in framework.rules:
        if isinstance(rule, Carry):
            lines.append(f"| {listed(rule.keys)} | {', '.join(f'`{key}`' for key in rule.ours.split())} |")
    refused = [rule for rule in framework.rules if isinstance(rule, Refuse)]
    groups = {
        "Left out": [rule.feature for rule in refused if not rule.changes_result],
        "Unsupported": [rule.feature for rule in refused if rule.changes_result],
    }
    lines += ["", *(f"- **{name}:** {'; '.join(features)}." for name, features in groups.items())]
    lines += ["", "<details><summary>Irrelevant here</summary>", "", "| Such as | Because |", "|---|---|"]
    for rule in framework.rules:
        if isinstance(rule, Ignore):
            lines.append(f"| {listed(rule.keys)} | {rule.reason} |")
    return "\n".join([*lines, "", "</details>", ""])


def listed(keys: Sequence[str]) -> str:
    """Shows the first keys, each without the section that it shares with the one before."""
    shown, last = [], None
    for key in keys[:SHOWN]:
        section, _, name = key.rpartition(".")
        shown.append(f"`{name if section == last else PREFIXES.sub('', key)}`")
        last = section
    return ", ".join(shown) + (", ..." if len(keys) > SHOWN else "")


if __name__ == "__main__":
    path = Path(__file__).with_suffix(".md")
    path.write_text(updated(path.read_text()))

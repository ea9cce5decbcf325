"""Records the results of the tests that are cells of a table, and writes the manual's tables from them.

`pytest --support FILE` adds a line to FILE for each cell that it runs. `python -m tests.support.table FILE...` merges
such files into docs/support.jsonl, which has each cell's latest result on a CPU and on a GPU, and writes the tables.
"""

import json
import re
import sys
from pathlib import Path

DOCS = Path(__file__).parents[2] / "docs"
RESULTS = DOCS / "support.jsonl"
# For each table: its page, and the headings of the names that make a row. The rest of a cell's names make its column.
TABLES = {"transports": ("support.md", ["Trainer", "Engine"]), "families": ("models.md", ["Family"])}
_BLOCK = re.compile(r"(<!-- make support -->\n).*?(<!-- end -->)", re.DOTALL)


class Recorder:
    """A pytest plugin. A test takes part by recording its `cell`, and then its `gap` or why it is `refused`."""

    def __init__(self, path, device):
        self._path, self._device = path, device

    def pytest_runtest_logreport(self, report):
        facts = dict(report.user_properties)
        if "cell" in facts and report.when == "call":
            result = "failed"
            if report.passed:
                result = "refused" if "refused" in facts else f"{facts['gap']:.0e}"
            with self._path.open("a") as file:
                print(json.dumps({"cell": facts["cell"], "device": self._device, "result": result}), file=file)


def merged(paths):
    """Returns the last result of each cell on a CPU and on a GPU. A refusal depends on neither."""
    latest = {}
    for row in (json.loads(line) for path in paths for line in Path(path).read_text().splitlines()):
        results = latest.setdefault(tuple(row["cell"]), {})
        if row["result"] == "refused" or any(each["result"] == "refused" for each in results.values()):
            results.clear()
        results[row["device"] != "CPU"] = row
    return {cell: [results[on_gpu] for on_gpu in sorted(results)] for cell, results in latest.items()}


def shown(row):
    if row["result"] == "refused":
        return "refused"
    result = "**failed**" if row["result"] == "failed" else row["result"]
    return result if row["device"] == "CPU" else f"{result} ({row['device']})"


def table_of(results, headings):
    rows, columns = (
        dict.fromkeys(cell[part] for cell in results) for part in (slice(len(headings)), slice(len(headings), None))
    )
    lines = [[*headings, *(", ".join(f"`{name}`" for name in column) for column in columns)]]
    lines.append(["---"] * len(lines[0]))
    for row in rows:
        cells = (", ".join(map(shown, results.get(row + column, ()))) or "not run" for column in columns)
        lines.append([*(f"`{name}`" for name in row), *cells])
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def pages(results):
    """Yields each page's path, and its text with the table of these results."""
    for name, (page, headings) in TABLES.items():
        table = table_of({cell[1:]: rows for cell, rows in sorted(results.items()) if cell[0] == name}, headings)
        yield DOCS / page, _BLOCK.sub(rf"\1\n{table}\n\2", (DOCS / page).read_text())


if __name__ == "__main__":
    everything = merged([RESULTS, *sys.argv[1:]])
    RESULTS.write_text("".join(f"{json.dumps(row)}\n" for _, rows in sorted(everything.items()) for row in rows))
    for path, text in pages(everything):
        path.write_text(text)

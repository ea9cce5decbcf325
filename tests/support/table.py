"""Writes the results of the trainer x engine x transport tests into docs/support.md."""

import re

_BLOCK = re.compile(r"(<!-- make support -->\n).*?(<!-- end -->)", re.DOTALL)


class SupportTable:
    """A pytest plugin. A test takes part by recording a `cell` and, if it gets that far, its `gap`."""

    def __init__(self, path):
        self._path, self._cells = path, {}

    def pytest_runtest_logreport(self, report):
        facts = dict(report.user_properties)
        if "cell" in facts and report.when == "call":
            self._cells[facts["cell"]] = f"{facts['gap']:.0e}" if report.passed else "**failed**"

    def pytest_sessionfinish(self):
        trainers, engines, transports = (list(dict.fromkeys(names)) for names in zip(*self._cells, strict=True))
        rows = [["Trainer", "Engine", *(f"`{name}`" for name in transports)], ["---"] * (2 + len(transports))]
        for trainer in trainers:
            for engine in engines:
                results = (self._cells.get((trainer, engine, name), "not run") for name in transports)
                rows.append([f"`{trainer}`", f"`{engine}`", *results])
        table = "".join(f"| {' | '.join(row)} |\n" for row in rows)
        self._path.write_text(_BLOCK.sub(lambda found: f"{found[1]}\n{table}\n{found[2]}", self._path.read_text()))

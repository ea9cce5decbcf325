import runpy
from pathlib import Path

import pytest

from pitstop.config.load import KEYS
from pitstop.importers.nemo_rl.table import NEMO_RL
from pitstop.importers.rules import Carry
from pitstop.importers.verl.table import VERL

PAGE = Path(__file__).parents[2] / "docs/migrating.md"


def test_the_manual_has_the_importers_tables():
    updated = runpy.run_path(str(PAGE.with_suffix(".py")))["updated"]
    assert PAGE.read_text() == updated(PAGE.read_text()), "run python docs/migrating.py"


@pytest.mark.parametrize("framework", [VERL, NEMO_RL], ids=lambda framework: framework.name)
def test_the_tables_name_keys_that_exist(framework):
    names = {part for key in KEYS for part in (key, key.rpartition(".")[2], key.partition(".")[0] + ".*")}
    assert {name for rule in framework.rules if isinstance(rule, Carry) for name in rule.ours.split()} <= names

import json

import pytest

from pitstop.run_folder import RunFolder, repeated
from tests.support.cluster import config_for


def test_rows_are_written_as_plain_json_with_a_number_for_each_token_of_a_run_or_not_at_all(tmp_path):
    row = {"step": 1, 'a "text"': "é\ud800\n", "rewards": {"r": 0.5}}
    with RunFolder(config_for("unused", out=str(tmp_path)), None) as folder:
        folder.append("rollouts", [row | {"versions": repeated([(9, 2), (10, 1)])}, {"versions": repeated([])}])
        with pytest.raises(TypeError):
            folder.append("rollouts", [row, {"step": print}])
    expected = [json.dumps(row | {"versions": [9, 9, 10]}), '{"versions": []}']
    assert (tmp_path / "rollouts.jsonl").read_text().splitlines() == expected

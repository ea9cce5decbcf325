"""Against the real libraries. wandb is offline."""

import json
import socket
import struct
import sys

import pytest
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator

from pitstop.config.schema import Config
from pitstop.errors import InputError
from pitstop.report.trackers import Trackers, check_trackers
from tests.report.folders import metrics_row


@pytest.fixture
def offline(tmp_path, monkeypatch):
    """Every address that wandb has is a socket of ours, which nothing may connect to."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        url = f"http://127.0.0.1:{server.getsockname()[1]}"
        variables = {"MODE": "offline", "ERROR_REPORTING": "false"}
        variables |= {f"X_DISABLE_{part}": "true" for part in ("STATS", "MACHINE_INFO")}
        variables |= dict.fromkeys(("BASE_URL", "X_STATS_COREWEAVE_METADATA_BASE_URL"), url)
        variables |= {f"{kind}_DIR": str(tmp_path / kind) for kind in ("CONFIG", "CACHE", "DATA")}
        for name, value in variables.items():
            monkeypatch.setenv(f"WANDB_{name}", value)
        import wandb

        yield
        wandb.teardown()
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()


def config_of(folder, *trackers):
    engine = {"args": ["--api-key", "Sesame"], "env": {"ANY": "Sesame"}}
    return Config(model="tiny", out=str(folder), data={"train": "tasks"}, trackers=list(trackers), engine=engine)


def attempt(config, after, rewards):
    """Returns the warnings."""
    check_trackers(config)
    warnings = []
    with Trackers(config, after, warnings.append) as trackers:
        if not after:
            trackers.evaluated({"step": 0, "reward/mean": 0.125})
        for step, reward in enumerate(rewards, after + 1):
            trackers.stepped(metrics_row(step) | {"reward/mean": reward})
    return warnings


def scalars(folder):
    events = EventAccumulator(str(folder / "tensorboard")).Reload()
    return {
        tag: [(e.step, e.tensor_proto.float_val[0]) for e in events.Tensors(tag)] for tag in events.Tags()["tensors"]
    }


def records(path):
    """wandb's file is a LevelDB log, and this one fits in a block."""
    from wandb.proto.wandb_internal_pb2 import Record

    content, at = path.read_bytes(), 7
    while at < len(content):
        _, size, _ = struct.unpack_from("<IHB", content, at)
        yield Record.FromString(content[at + 7 : (at := at + 7 + size)])


def test_tensorboard_goes_on_from_a_checkpoint_and_forgets_the_steps_after_it(tmp_path):
    config = config_of(tmp_path, "tensorboard")
    assert attempt(config, 0, [1, 2, 3, 4]) == attempt(config, 2, [30]) == []
    found = scalars(tmp_path)
    assert found["reward/mean"] == [(1, 1), (2, 2), (3, 30)] and found["eval/reward/mean"] == [(0, 0.125)]
    assert "time/step" in found and not {"step", "time/began", "refit/transport"} & found.keys()


def test_wandb_goes_on_in_the_same_run_and_gets_no_secret(tmp_path, offline):
    config, logged, ids = config_of(tmp_path, "wandb"), [], []
    for after, rewards in ((0, [1, 2]), (2, [3])):
        assert attempt(config, after, rewards) == []
        [path] = tmp_path.glob("wandb/latest-run/*.wandb")
        assert b"Sesame" not in path.read_bytes() and b"trainer.lr" in path.read_bytes()
        for record in records(path):
            if record.HasField("run"):
                ids.append(record.run.run_id)
            row = {"/".join(item.nested_key) or item.key: json.loads(item.value_json) for item in record.history.item}
            logged += [(row["step"], key, value) for key, value in row.items() if key.endswith("reward/mean")]
    assert logged == [(0, "eval/reward/mean", 0.125), *((step, "reward/mean", step) for step in (1, 2, 3))]
    assert len(ids) >= 2 and len(set(ids)) == 1


def test_a_tracker_that_fails_warns_once_and_the_other_goes_on(tmp_path, offline):
    (tmp_path / "wandb-id").write_text("not/an/id")
    [warning] = attempt(config_of(tmp_path, "wandb", "tensorboard"), 1, [2, 3])
    assert "the tracker wandb failed" in warning and "Run ID" in warning
    assert scalars(tmp_path)["reward/mean"] == [(2, 2), (3, 3)]


def test_a_run_that_fails_keeps_its_error_and_its_steps(tmp_path):
    with pytest.raises(KeyboardInterrupt), Trackers(config_of(tmp_path, "tensorboard"), 0, pytest.fail) as trackers:
        trackers.stepped(metrics_row(1))
        raise KeyboardInterrupt
    assert scalars(tmp_path)["reward/mean"] == [(1, 0.25)]


@pytest.mark.parametrize("name", ["tensorboard", "wandb"])
def test_a_missing_library_is_named_with_its_extra(tmp_path, monkeypatch, name):
    monkeypatch.setitem(sys.modules, name, None)  # how Python marks a module as absent
    with pytest.raises(InputError, match=rf'pip install "\.\[{name}\]"'):
        check_trackers(config_of(tmp_path, name))

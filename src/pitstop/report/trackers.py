"""Sends a run's metrics to TensorBoard and to Weights & Biases."""

import importlib.util
import queue
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, closing, contextmanager
from pathlib import Path
from typing import Self

from pitstop.config.schema import Config
from pitstop.errors import InputError
from pitstop.report.settings import public_settings
from pitstop.run_folder import Row, numbers

CLOSE_S = 60.0
Log = Callable[[int, dict[str, float]], None]


def check_trackers(config: Config) -> None:
    for name in config.trackers:
        if not importlib.util.find_spec(name):
            raise InputError(f'the tracker {name} is not installed; run pip install ".[{name}]" in Pitstop\'s checkout')
    if "wandb" in config.trackers:
        _check_wandb()


class Trackers:
    """Feeds the trackers of a run that goes on after `step`.

    Each tracker has a thread, so one that fails or hangs holds up nothing.
    """

    def __init__(self, config: Config, step: int, warn: Callable[[str], None]) -> None:
        self._config, self._step, self._warn = config, step, warn
        self._queues: dict[str, queue.SimpleQueue] = {name: queue.SimpleQueue() for name in config.trackers}
        self._threads = [threading.Thread(target=self._feed, args=[n], name=n, daemon=True) for n in self._queues]

    def __enter__(self) -> Self:
        for thread in self._threads:
            thread.start()
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self._send(_RunFailed() if kind else None)
        deadline = time.monotonic() + CLOSE_S
        for thread in self._threads:
            thread.join(deadline - time.monotonic())
            if thread.is_alive():
                self._warn(f"warning: the tracker {thread.name} did not finish in {CLOSE_S:.0f} s, and may lack steps")

    def stepped(self, row: Row) -> None:
        self._send((row["step"], _values(row, "")))

    def evaluated(self, row: Row) -> None:
        self._send((row["step"], _values(row, "eval/")))

    def _send(self, item: object) -> None:
        for waiting in list(self._queues.values()):
            waiting.put(item)

    def _feed(self, name: str) -> None:
        try:
            with _TRACKERS[name](self._config, self._step) as log:
                for item in iter(self._queues[name].get, None):
                    if isinstance(item, _RunFailed):
                        raise item
                    log(*item)
        except _RunFailed:
            pass
        except Exception as error:
            del self._queues[name]
            self._warn(f"warning: the tracker {name} failed, and the run goes on without it: {error!r}")


class _RunFailed(Exception):
    """Raised inside a tracker, so that it can mark the run as failed."""


def _values(row: Row, prefix: str) -> dict[str, float]:
    return {prefix + key: value for key, value in numbers(row).items() if key != "step"}


@contextmanager
def _tensorboard(config: Config, step: int) -> Iterator[Log]:
    from tensorboard.compat.proto.event_pb2 import Event, SessionLog
    from tensorboard.summary.writer.event_file_writer import EventFileWriter

    def log(step: int, values: dict[str, float]) -> None:
        scalars = [{"tag": tag, "simple_value": value} for tag, value in values.items()]
        writer.add_event(Event(wall_time=time.time(), step=step, summary={"value": scalars}))
        writer.flush()

    with closing(EventFileWriter(str(Path(config.out, "tensorboard")))) as writer:
        # TensorBoard forgets what an earlier attempt logged from this step on.
        writer.add_event(Event(step=step + 1 if step else 0, session_log={"status": SessionLog.START}))
        yield log


@contextmanager
def _wandb(config: Config, step: int) -> Iterator[Log]:
    import wandb

    given, folder = wandb.setup().settings, Path(config.out)
    kept = folder / "wandb-id"
    run = wandb.init(
        id=kept.read_text().strip() if step and kept.exists() else None,
        resume=given.resume or "allow",
        project=given.project or "pitstop",
        name=given.run_name or folder.name,
        dir=None if "root_dir" in given.model_fields_set else folder,
        config=public_settings(config.model_dump(exclude_none=True)),
        allow_val_change=True,
        reinit="create_new",
        # Its metadata has the command line, whose overrides may hold secrets.
        settings=wandb.Settings(x_disable_meta=True, console="off", quiet=True, finish_timeout=CLOSE_S / 2),
    )
    exit_code = 1
    try:
        kept.write_text(f"{run.id}\n")
        run.define_metric("*", step_metric="step")  # wandb's own step cannot go back to a checkpoint's
        yield lambda step, values: run.log({"step": step} | values)
        exit_code = 0
    finally:
        run.finish(exit_code)


def _check_wandb() -> None:
    import wandb

    try:
        if (
            wandb.run
            or wandb.setup().settings.mode not in ("online", "shared")
            or wandb.login(prompt=False, verify=False)
        ):
            return
        problem = "is not logged in"
    except (wandb.Error, ValueError) as error:
        problem = f"cannot start ({error})"
    wandb.teardown()  # or a notebook would go on with the variables as they were
    raise InputError(f"the tracker wandb {problem}; run `wandb login`, set WANDB_API_KEY, or set WANDB_MODE=offline")


_TRACKERS: dict[str, Callable[[Config, int], AbstractContextManager[Log]]] = {
    "tensorboard": _tensorboard,
    "wandb": _wandb,
}

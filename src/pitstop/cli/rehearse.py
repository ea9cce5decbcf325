"""`pitstop rehearse` takes three steps of a run on a tiny random model, and then times the transports."""

import itertools
import shutil
import sys
import tempfile
import time
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from pitstop.concurrency import RunSync, event_loop, first
from pitstop.config.schema import Config
from pitstop.controller.preflight.plan import Plan, make_plan
from pitstop.controller.preflight.summary import labelled
from pitstop.controller.rehearsal.failure_file import Evidence, write_failure_file
from pitstop.controller.rehearsal.settings import STEPS, differences, few_of_each_set, rehearsal_config, ways_of
from pitstop.controller.rehearsal.steps import Observer, take_steps
from pitstop.controller.rehearsal.transport_speed import Speed, link_of, transport_speeds
from pitstop.controller.signals import StopSignals, exiting_if_terminated
from pitstop.errors import InputError, PitstopError, TerminatedError
from pitstop.models.random_model import write_random_model
from pitstop.report.trackers import check_trackers

_TASKS = 64  # spread over all the run's


def rehearse(asked: Config) -> None:
    """Raises if the rehearsal fails, and says where the file about that is."""
    began = time.monotonic()
    with exiting_if_terminated(), event_loop() as run, _scratch(Path(asked.out)) as folder:
        evidence = Evidence(asked, folder)
        try:
            failed = _rehearse(evidence, run)
        except (KeyboardInterrupt, TerminatedError) as error:  # which is how a hang may end
            if evidence.plan:
                print(_reported(evidence, error, run), file=sys.stderr)
            raise
        except (PitstopError, OSError) as error:
            raise PitstopError(f"{error}\n\n{_reported(evidence, error, run)}") from error
        except Exception as error:
            error.add_note(f"\n{_reported(evidence, error, run)}")
            raise
        if failed:
            evidence.stage = f"timing the transport {failed[0].transport}, after the steps had passed"
            assert failed[0].error
            print(f"warning: {_reported(evidence, failed[0].error, run)}", file=sys.stderr)
    print(f"the rehearsal passed in {time.monotonic() - began:.0f} s")


def _rehearse(evidence: Evidence, run: RunSync) -> list[Speed]:
    """Returns the transports that failed. The run's own has by then carried three refits."""
    with closing(make_plan(_with_usable_trackers(evidence.asked), run)) as real:
        evidence.real = real
    for label, text in real.summary.items():
        if label != "memory":
            _show(label, [text])

    with ExitStack() as stack:
        config = rehearsal_config(real.config, evidence.folder, stack.enter_context(_published(real.config)))
        evidence.stage = "making the random model"
        _show("rehearsal", [*_write_models(real.config, config), *differences(real.config, config)])

        evidence.stage = "checking the config for the random model"
        plan = stack.enter_context(closing(make_plan(config, run)))
        tasks = plan.tasks[:: max(1, len(plan.tasks) // _TASKS)]
        plan = replace(plan, tasks=tasks, eval_tasks=few_of_each_set(plan.eval_tasks, config.rollout.prompts))
        evidence.plan, observer = plan, Observer(STEPS)
        try:
            take_steps(plan, run, observer)
        finally:
            evidence.stage, evidence.setbacks = observer.stage, observer.setbacks

        speeds = []
        if config.generates:
            evidence.stage = "timing the transports"
            with StopSignals(observer.warn) as signals:
                speeds = run(first([_timed(plan, evidence.logs), signals.stop()]))
    if "memory" in real.summary:
        _show("memory", ["for the real model and batch:", real.summary["memory"]])
    return [speed for speed in speeds if speed.error]


def _with_usable_trackers(asked: Config) -> Config:
    """Only warns of a tracker that this machine cannot reach, since a rehearsal sends it nothing."""
    try:
        check_trackers(asked)
    except InputError as error:
        print(f"warning: the real run would stop here: {error}", file=sys.stderr)
        return asked.model_copy(update={"trackers": []})
    return asked


def _write_models(real: Config, config: Config) -> Iterator[str]:
    yield "the model has " + write_random_model(
        real.model, Path(config.model), ways_of(real), real.dtype, real.seed, real.engine.quantization
    )
    if real.teacher.model and config.teacher.model:  # another seed, or it would have nothing to teach
        yield "the teacher has " + write_random_model(
            real.teacher.model,
            Path(config.teacher.model),
            real.teacher.layout.ranks,
            real.dtype,
            real.seed + 1,
            real.teacher.quantization,
        )


async def _timed(plan: Plan, logs: Path) -> list[Speed]:
    _show("transport", [link_of(plan) + ":"])
    speeds = []
    async for speed in transport_speeds(plan, logs):
        chosen = " (the run's)" if speed.transport == plan.config.refit.transport else ""
        _show("", [f"{speed.transport:<11} {speed.outcome}{chosen}"])
        speeds.append(speed)
    return speeds


def _show(label: str, lines: Iterable[str]) -> None:
    for line in lines:
        print(labelled(label, line), flush=True)
        label = ""


def _reported(evidence: Evidence, error: BaseException, run: RunSync) -> str:
    """Writes the failure's file, and returns what to tell the user."""
    stage = f"This happened at the stage: {evidence.stage}."
    try:
        path = write_failure_file(evidence, error, run)
    except (OSError, PitstopError) as problem:  # it must not hide the error
        return f"{stage} No file about it could be written: {problem}"
    return f"{stage}\nIf the fault may be Pitstop's, send us this file, which leaves out secrets and data: {path}"


@contextmanager
def _scratch(out: Path) -> Iterator[Path]:
    """Gives a new folder beside the run's, which other nodes then see as they would see that.

    Afterwards it is removed. If it has a failure's file, it keeps that and the logs.
    """
    with _new_folder(out.parent, f"{out.name}.rehearsal-", "out") as folder:
        try:
            yield folder
        finally:
            if (folder / "failure.md").exists():
                for name in ("model", "teacher", "run/model", "run/best", "run/checkpoints", "run/published"):
                    shutil.rmtree(folder / name, ignore_errors=True)
            else:
                shutil.rmtree(folder, ignore_errors=True)


@contextmanager
def _published(real: Config) -> Iterator[Path | None]:
    """Gives a new folder on the file system of `refit.folder`, whose own versions may belong to a run."""
    if not real.refit.folder or Path(real.refit.folder).is_relative_to(real.out):
        yield None
        return
    with _new_folder(Path(real.refit.folder), "rehearsal-", "refit.folder") as folder:
        try:
            yield folder
        finally:
            shutil.rmtree(folder, ignore_errors=True)


@contextmanager
def _new_folder(parent: Path, prefix: str, key: str) -> Iterator[Path]:
    """Gives a new folder. Afterwards it removes the parents that it had to make, if they are empty."""
    try:
        made = list(itertools.takewhile(lambda path: not path.exists(), (parent, *parent.parents)))
        parent.mkdir(parents=True, exist_ok=True)
        folder = Path(tempfile.mkdtemp(prefix=prefix, dir=parent))
    except OSError as error:
        raise InputError(
            f"a rehearsal needs a folder of its own in {parent}: {error.strerror}; choose another place with {key}=..."
        ) from None
    try:
        yield folder
    finally:
        with suppress(OSError):
            for path in made:
                path.rmdir()

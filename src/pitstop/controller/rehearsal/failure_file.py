"""Writes the one file that tells Pitstop's maintainers all they need to know about a rehearsal that failed."""

import asyncio
import json
import os
import re
import sys
import traceback
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from pitstop.announcement import LISTENING
from pitstop.concurrency import RunSync, together
from pitstop.config.schema import Config
from pitstop.controller.deployment import deploy
from pitstop.controller.preflight.plan import Plan
from pitstop.controller.preflight.summary import labelled
from pitstop.controller.rehearsal import machine
from pitstop.controller.rehearsal.redaction import Redactor, message_of
from pitstop.errors import PitstopError
from pitstop.launch.interpreters import versions
from pitstop.launch.placement import Assignment
from pitstop.report.settings import HIDDEN, public_settings
from pitstop.rollout.failures import FAILURE_LOG

# The plan's other lines show data.
_PLAN_LINES = ("model", "steps", "rollout", "trainer", "passes", "engine", "teacher", "refit", "memory")
_ROLES = ("trainer", "engine", "teacher")
_PROMPT_SETTINGS = ("data.system", "data.prompt_template", "data.template_args", "judge.rubric")
_LIBRARIES = re.compile(
    r"pitstop-rl|torch|triton|transformers|tokenizers|peft|numpy|ray|vllm|sglang.*|sgl-kernel|megatron-core|nixl.*"
    r"|transformer-engine.*|flash.*|nvidia-(nccl|cuda-runtime|cudnn)(-cu\d+)?"
)
_VARIABLES = ("CUDA_", "NCCL_", "GLOO_", "UCX_", "NIXL_", "TORCH", "PYTORCH_", "VLLM_", "SGLANG_", "OMP_")
_TAIL_LINES, _TRACEBACK_LINES, _LINE_CHARS, _LOG_BYTES = 40, 80, 500, 4 << 20
_MOST_LOGS = 24
_NODES_S = 60


@dataclass
class Evidence:
    """Gathers what is known of a rehearsal as it goes."""

    asked: Config
    folder: Path
    stage: str = "checking the config for the real size"
    real: Plan | None = None
    plan: Plan | None = None  # of the rehearsal
    setbacks: list[str] = field(default_factory=list)

    @property
    def logs(self) -> Path:
        return self.folder / "run" / "logs"


def write_failure_file(evidence: Evidence, error: BaseException, run: RunSync) -> Path:
    """Writes the file into the rehearsal's folder, and returns its path."""
    redacted = Redactor(
        evidence.asked, os.environ, evidence.plan.tasks + evidence.plan.eval_tasks if evidence.plan else []
    )
    sections = {
        "Stage": evidence.stage,
        "What went wrong before the error": "\n".join(evidence.setbacks),
        "Error, with its first cause first": "\n\n".join(reversed(list(_exceptions(error)))),
        "Plan of the real run": _plan_lines(evidence.real),
        "Plan of the rehearsal": _plan_lines(evidence.plan),
        "Layout": "\n".join(f"{name}: {_where(each)}" for name, _, each in _processes(evidence.plan)),
        "Config": _settings(evidence.asked),
        "Config of the random model": _model_config(evidence.folder / "model" / "config.json"),
        "Versions": "\n".join(_versions(evidence.asked)),
        "Variables of the controller": "\n".join(
            f"{name}={value}" for name, value in sorted(os.environ.items()) if name.startswith(_VARIABLES)
        ),
        "The controller's machine": machine.describe_machine(),
        **{f"Log of {name}": excerpt for name, excerpt in _excerpts(evidence.logs)},
    }
    path = evidence.folder / "failure.md"
    path.write_text(_page(sections, redacted), errors="backslashreplace")  # now, in case the cluster does not answer
    if evidence.plan and evidence.plan.placement.remote:
        sections |= run(_nodes(evidence.plan, evidence.logs))
        path.write_text(_page(sections, redacted), errors="backslashreplace")
    return path


def _page(sections: dict[str, str], redacted: Redactor) -> str:
    parts = ["# A rehearsal of Pitstop failed\n"]
    for title, text in sections.items():
        if text:
            lines = "\n".join(line[:_LINE_CHARS] for line in redacted(text).splitlines())
            parts.append(f"## {title}\n\n````\n{lines}\n````\n")
    return "\n".join(parts)


def _exceptions(error: BaseException | None) -> Iterator[str]:
    """Yields the error, and then each that it was raised from. Notes are left out, since the user's code fills them."""
    seen = set()
    while error and id(error) not in seen:
        seen.add(id(error))
        frames = "".join(traceback.format_tb(error.__traceback__, limit=-4 if isinstance(error, PitstopError) else -20))
        yield f"{type(error).__name__}: {message_of(error)}\n{frames}".rstrip()
        error = error.__cause__ or (None if error.__suppress_context__ else error.__context__)


def _plan_lines(plan: Plan | None) -> str:
    summary = plan.summary if plan else {}
    return "\n".join(labelled(label, summary[label]) for label in _PLAN_LINES if label in summary)


def _processes(plan: Plan | None) -> Iterator[tuple[str, str, Assignment]]:
    """Yields the name, the role and the place of each worker."""
    if plan:
        placement = plan.placement
        yield from ((f"trainer-{rank}", "trainer", each) for rank, each in enumerate(placement.ranks))
        for role, replicas in (("engine", placement.replicas), ("teacher", placement.teachers)):
            yield from ((f"{role}-{index}", role, each) for index, parts in enumerate(replicas) for each in parts)


def _where(assignment: Assignment) -> str:
    node, gpus = assignment.node, ", ".join(map(str, assignment.gpus))
    return f"{f'GPU {gpus}' if gpus else 'the CPU'} of {node.address}, which has {node.cpus} CPUs and {node.gpus} GPUs"


def _settings(config: Config) -> str:
    lines = [f"{role}.env.{name} = {HIDDEN}" for role in _ROLES for name in getattr(config, role).env]
    for key, value in public_settings(config.model_dump(exclude_defaults=True)).items():
        is_private = key.startswith(_PROMPT_SETTINGS) and isinstance(value, str | list) and value
        lines.append(f"{key} = {json.dumps(HIDDEN if is_private else value)}")
    return "\n".join(lines)


def _model_config(path: Path) -> str:
    settings = json.loads(path.read_bytes()) if path.is_file() else {}
    return "\n".join(f"{key} = {json.dumps(value)}" for key, value in settings.items())


def _versions(config: Config) -> Iterator[str]:
    roles = {sys.executable: ["controller"]}
    for role in _ROLES if config.teacher.model else _ROLES[:2]:
        roles.setdefault(getattr(config, role).python or sys.executable, []).append(role)
    yield f"Python {sys.version.split()[0]} runs the controller"
    for python, names in roles.items():
        yield f"{', '.join(names)}: {python}"
        try:
            installed = versions(python, f"{names[-1]}.python")
        except PitstopError as error:
            yield f"  {error}"
        else:
            yield from (
                f"  {name} {version}" for name, version in sorted(installed.items()) if _LIBRARIES.fullmatch(name)
            )


def _excerpts(logs: Path) -> Iterator[tuple[str, str]]:
    """Yields a part of each worker's log. Of many, those with a traceback come first."""
    paths = sorted(path for path in logs.glob("*.log") if path.name != FAILURE_LOG)  # that one quotes the data
    excerpts = [(path.stem, _excerpt(_lines_of(path))) for path in paths]
    yield from sorted(excerpts, key=lambda each: "Traceback" not in each[1])[:_MOST_LOGS]


def _lines_of(log: Path) -> list[str]:
    with log.open("rb") as file:
        start = file.seek(max(0, log.stat().st_size - _LOG_BYTES))
        lines = file.read().decode(errors="replace").splitlines()
    return [line for line in lines[bool(start) :] if line.strip(" ^~")]


def _excerpt(lines: Sequence[str]) -> str:
    """Returns the log's end, after its first traceback."""
    tail = max(0, len(lines) - _TAIL_LINES)
    first = next((index for index, line in enumerate(lines[:tail]) if "Traceback (most recent" in line), tail)
    if first + _TRACEBACK_LINES >= tail:
        return "\n".join(lines[first:])
    return "\n".join([*lines[first : first + _TRACEBACK_LINES], "...", *lines[tail:]])


async def _nodes(plan: Plan, logs: Path) -> dict[str, str]:
    """Has each of the run's nodes describe itself."""
    places = {each.node.address: (role, each) for _, role, each in _processes(plan)}
    found = {f"Node {address}": "it did not answer" for address in places}
    logs.mkdir(parents=True, exist_ok=True)
    with suppress(PitstopError, OSError):
        async with asyncio.timeout(_NODES_S), deploy(plan, logs) as deployment:

            async def ask(address: str) -> None:
                role, assignment = places[address]
                with suppress(PitstopError):
                    process = await deployment.start_module(
                        f"node-{address}", role, machine.__name__, assignment, _NODES_S
                    )
                    await process.stop()
                    text = (logs / f"node-{address}.log").read_text(errors="replace")
                    found[f"Node {address}"] = text.partition(LISTENING)[0]

            await together(map(ask, places))
    return found

"""Defines the verbs of a run. Users get them from `pitstop.start`, and the built-in loop is written on them."""

import functools
import os
import time
from collections.abc import Callable, Coroutine, Iterable, Sequence
from pathlib import Path
from typing import Any, Concatenate, ParamSpec, TypeVar

import numpy as np

from pitstop.concurrency import together
from pitstop.controller.evaluation import evaluator
from pitstop.controller.evaluation.history import EvalHistory
from pitstop.controller.metrics import MetricsLogger
from pitstop.controller.preflight.length import how_to_go_on
from pitstop.controller.preflight.plan import Plan, Pool
from pitstop.controller.steps import Steps
from pitstop.controller.supervised import SupervisedSteps
from pitstop.controller.thumbnails import save_thumbnails
from pitstop.controller.train_step import Advantages, LossChoice
from pitstop.controller.watchdog import Watchdog
from pitstop.errors import InputError, WorkerError
from pitstop.messages import Role
from pitstop.rollout.episode import Group
from pitstop.rollout.failures import check_failures
from pitstop.rollout.pool import RolloutPool
from pitstop.run_folder import Row
from pitstop.tasks.episode import Episode
from pitstop.tasks.task import Task

P = ParamSpec("P")
T = TypeVar("T")
_PROMPTS_IN_A_STEP = 2**32  # at most; so the seeds of a step's prompts follow from the step alone


def _in_turn(
    verb: Callable[Concatenate["Run", P], Coroutine[Any, Any, T]],
) -> Callable[Concatenate["Run", P], Coroutine[Any, Any, T]]:
    @functools.wraps(verb)
    async def queued(run: "Run", /, *arguments: P.args, **options: P.kwargs) -> T:
        return await run._steps.in_turn(lambda: verb(run, *arguments, **options))

    return queued


class Run:
    """Gives a training loop its verbs. A step is a `rollout`, one or more updates, and a `refit`.

    Attributes:
        config: The run's settings, with their defaults filled in.
        tasks: The training tasks, in the order of their files.
        eval_tasks: The validation tasks.
    """

    def __init__(self, plan: Plan, steps: Steps, pool: Pool, watchdog: Watchdog, logger: MetricsLogger) -> None:
        self.config, self.tasks, self.eval_tasks = plan.config, plan.tasks, plan.eval_tasks
        self._steps, self._pool, self._watchdog, self._logger = steps, pool, watchdog, logger
        self._eval, self._history = plan.eval, EvalHistory(plan.config, logger)
        self._resumed_at = steps.at.step
        self._own_model = (logger.folder.path / "model").resolve()
        self._saved_to = {self._own_model}

    @property
    def step(self) -> int:
        """Returns how many steps have ended. A resumed run begins at the step of its checkpoint."""
        return self._steps.at.step

    @property
    def evaluation_due(self) -> bool:
        """Says whether `eval.every`, or the run's start or end, calls for an evaluation that this step has not had."""
        return bool(self.eval_tasks) and self._history.is_due(self.step)

    async def rollout(self, tasks: Iterable[Task] | None = None) -> list[Group]:
        """Samples and scores `rollout.samples` episodes of each task, and returns a group of them for each task.

        Without `tasks`, it returns the step's batch as `pitstop train` schedules it: shuffled, resumed where a
        checkpoint left off, generated ahead up to `algorithm.max_staleness`, and with tied groups resampled for DAPO.

        Failed episodes are left out, so a group of a task that you gave can be short or empty.
        """
        async with self._steps.engines_turn() if tasks is None else self._steps.overlapping_rollout():
            with self._steps.current.stopwatch.timed("rollout"):
                playing = self._steps.next_batch() if tasks is None else self._play(_task_list(tasks))
                groups = await self._watchdog.engines(playing)
        episodes = [episode for group in groups for episode in group]
        check_failures(episodes, self.config.rollout.max_failed)
        self._steps.current.metrics["episode/failed"] += sum(episode.failed for episode in episodes)
        sound = [[episode for episode in group if not episode.failed] for group in groups]
        self._steps.current.training.add(sound)
        return list(filter(None, sound)) if tasks is None else sound

    @_in_turn
    async def advantages(self, groups: Sequence[Group]) -> dict[Episode, Any]:
        """Returns each episode's advantage as the config's algorithm computes it: a number, or one for each token."""
        return await self._steps.train(lambda step: step.advantages(groups))

    @_in_turn
    async def forward(self, episodes: Iterable[Episode], model: Role = "policy") -> list[np.ndarray]:
        """Returns, for each episode, the logprob of each sampled token, or the value model's value before it.

        Ratios are relative to the policy's logprobs before a step's first update. An episode that neither `forward`
        nor `forward_backward` has seen by then takes the engine's logprobs for those.
        """
        outputs = await self._steps.train(lambda step: step.forward(episodes, model))
        return [output.copy() for output in outputs]

    @_in_turn
    async def forward_backward(
        self,
        episodes: Iterable[Episode],
        advantages: Advantages | None = None,
        *,
        loss: LossChoice = None,
        model: Role = "policy",
    ) -> None:
        """Adds the gradient of the loss, averaged over these episodes, to what `optim_step` will apply.

        Args:
            episodes: Episodes from `rollout`.
            advantages: For each episode, a number or one for each sampled token: as a list, or in a dict by episode.
            loss: An algorithm's name, such as "cispo", or a function like those that `algorithm.loss` names. A
                function runs in this process, and costs one more forward pass. The default is the config's loss.
            model: "value" trains PPO's value model on the returns that `advantages` has computed.
        """
        if self._resumed_at and self.step >= self.config.steps:
            raise InputError(
                f"this run was resumed at step {self._resumed_at}, and has taken its {self.config.steps} steps. Loop "
                f"over range(run.step, run.config.steps), {how_to_go_on(self.config)} to go on, or start anew with "
                "another out=..."
            )
        await self._steps.train(lambda step: step.forward_backward(episodes, advantages, loss, model))

    @_in_turn
    async def optim_step(self, lr: float | None = None, *, model: Role = "policy") -> float:
        """Clips and applies the gradient, and returns its norm. If that is not finite, the update is skipped.

        The default learning rate is the config's, on its schedule. A step's first update checks the engines' logprobs.
        """
        return await self._steps.update(lr, model)

    @_in_turn
    async def refit(self, *, wait: bool = True) -> int:
        """Ends the step: gives the engines the new weights, logs the step, and takes a checkpoint if one is due.

        It returns the version, which counts the steps. With `wait=False` it returns once the trainer has published
        that version, and the engines take it while the next step begins.
        """
        if models := self._steps.current.training.has_gradient:
            raise InputError(f"the {min(models)} model has a gradient to apply; call `optim_step` before `refit`")
        if self._steps.current.has_begun:
            await self._steps.end_step(wait)
        elif wait:
            await self._steps.refitted()
        self._watchdog.check()
        return self.step

    async def evaluate(self, tasks: Iterable[Task] | None = None) -> dict[str, Any]:
        """Evaluates the version that the engines serve as `[eval]` says, and returns the row it adds to eval.jsonl.

        The tasks are by default those of `data.eval`. Only then can the model become the one in `best/`.
        """
        steps, keeps_best = self._steps, tasks is None and self.config.eval.keep_best
        tasks = self.eval_tasks if tasks is None else _task_list(tasks)
        if not tasks:
            return {}
        async with steps.engines_turn():
            if keeps_best and steps.current.training.moved:
                raise InputError(
                    "the trainer has gone past the weights that the engines serve, so eval.keep_best could not keep "
                    "those; call `evaluate` after `refit`"
                )
            await steps.refitted()
            with steps.current.stopwatch.paused("evaluate"):
                began = time.time()
                metrics, samples = await self._evaluation(tasks)
                if not metrics["tasks"]:
                    return {}
                save = steps.save_weights if keeps_best else None
                return await steps.to_the_end(self._history.record(self.step, began, metrics, samples, save))

    @_in_turn
    async def save(self, folder: str | os.PathLike[str] | None = None) -> Path:
        """Writes the policy as a Hugging Face folder, by default the run's own `model/`, and returns its path.

        The folder must be new or empty, or one that this run has saved to.
        """
        path = self._own_model if folder is None else Path(folder).expanduser().resolve()
        if path not in self._saved_to and path.exists() and not (path.is_dir() and not any(path.iterdir())):
            raise InputError(f"{path} already exists; save to a new or empty folder")
        with self._steps.current.stopwatch.paused("save"):
            await self._steps.save_model(path)
        self._saved_to.add(path)
        if path == self._own_model:
            self._logger.folder.finish(self.step)
        return path

    async def _evaluation(self, tasks: Sequence[Task]) -> tuple[Row, list[Row]]:
        """Returns the metrics and the samples of the served version on the tasks. With `sft` there are no samples."""
        if isinstance(self._steps, SupervisedSteps):
            return await self._steps.validation_loss(tasks), []
        assert isinstance(self._pool, RolloutPool)
        evaluation = await self._watchdog.engines(evaluator.evaluate(self._pool, tasks, self._eval))
        check_failures(evaluation.episodes, self.config.rollout.max_failed)
        for episode in evaluation.episodes:
            if others := episode.distinct_versions - {self.step}:
                raise WorkerError(
                    f"{episode.replica} sampled with version {min(others)} in the evaluation of version {self.step}; "
                    "does something else send it weights?"
                )
        save_thumbnails(Path(self.config.out), evaluation.episodes)
        return evaluation.metrics(), list(evaluation.samples())

    async def _play(self, tasks: list[Task]) -> list[Group]:
        step = self._steps.current
        first = step.training.number * _PROMPTS_IN_A_STEP + step.prompts
        step.prompts += len(tasks)
        groups = await together(self._pool.play(task, index) for index, task in enumerate(tasks, first))
        return [group or [] for group in groups]


def _task_list(tasks: Iterable[Task]) -> list[Task]:
    listed = list(tasks) if isinstance(tasks, Iterable) else [None]
    if not listed or not all(isinstance(task, Task) for task in listed):
        raise InputError(f"expected a list of one or more tasks, such as run.tasks[:4], and got {tasks!r:.80}")
    return listed

"""Declares every command's arguments, and turns errors into messages.

A command imports its own module only when it runs, so that `pitstop --help` does not wait for torch.
"""

import asyncio
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

import pitstop
from pitstop.errors import PitstopError, TerminatedError
from pitstop.report.streams import forgiving_streams

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)
importing = typer.Typer(no_args_is_help=True, help="Turn a recipe into a config, and account for each of its settings.")
app.add_typer(importing, name="import")

ConfigFile = Annotated[Path, typer.Argument(metavar="CONFIG", help="A TOML file.")]
Overrides = Annotated[list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", help="Such as trainer.lr=1e-5.")]
Tasks = Annotated[str, typer.Argument(metavar="FILE", help="Tasks, named as in data.train, or a config.")]
Step = Annotated[
    int | None, typer.Option(help="Of a run, the checkpoint of this step. By default, its newest weights.")
]


@app.callback()
def _describe() -> None:
    """Train language models with reinforcement learning."""


@contextmanager
def reported(code: int = 1) -> Iterator[None]:
    """Turns an expected error into a message and that exit code."""
    try:
        yield
    except KeyboardInterrupt:
        print("interrupted", file=sys.stderr)
        raise typer.Exit(130) from None
    except TerminatedError as error:
        print(error, file=sys.stderr)
        raise typer.Exit(128 + error.signal) from None
    except (PitstopError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        raise typer.Exit(code) from None


@app.command()
def train(config: ConfigFile, overrides: Overrides = None) -> None:
    """Train a model, or go on with the run that is in its folder."""
    with forgiving_streams(), reported():
        pitstop.train(config, *overrides or [])


@app.command()
def check(
    config: ConfigFile,
    overrides: Overrides = None,
    gpus: Annotated[
        int | None,
        typer.Option(min=1, max=4096, help="Plan for a machine with so many GPUs, each of cluster.gpu_memory_gib."),
    ] = None,
) -> None:
    """Check the config, the data, the rewards and any run to resume, and print the plan. Starts nothing."""
    with reported(), asyncio.Runner() as runner:
        from pitstop.config.load import load_config

        asked = load_config(config, overrides or [])
        from pitstop.api.train import check

        check(asked, runner.run, gpus=gpus or 0)


@app.command()
def rehearse(config: ConfigFile, overrides: Overrides = None) -> None:
    """Take three steps of the run on a tiny random model, and time the transports. Leaves the run's folder alone."""
    with forgiving_streams(), reported():
        from pitstop.config.load import load_config

        asked = load_config(config, overrides or [])
        from pitstop.cli.rehearse import rehearse

        rehearse(asked)


@app.command()
def data(source: Tasks, overrides: Overrides = None) -> None:
    """Print the tasks as they are understood, in JSON Lines."""
    with reported():
        from pitstop.cli.data import print_tasks

        print_tasks(source, overrides or [])


@importing.command("verl", no_args_is_help=True, context_settings={"ignore_unknown_options": True})
def import_verl(
    arguments: Annotated[list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", help="As verl takes them.")] = None,
) -> None:
    """Stand in for `python3 -m verl.trainer.main_ppo` in a script, and print its run as a config."""
    with reported():
        from pitstop.cli.import_recipe import print_imported
        from pitstop.importers.verl import import_verl

        print_imported(lambda: import_verl(arguments or []))


@importing.command("nemo-rl")
def import_nemo_rl(
    recipe: Annotated[Path, typer.Argument(metavar="FILE.yaml", help="A recipe for GRPO or its relatives.")],
    overrides: Annotated[list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", help="In NeMo RL's names.")] = None,
) -> None:
    """Print a NeMo RL recipe as a config."""
    with reported():
        from pitstop.cli.import_recipe import print_imported
        from pitstop.importers.nemo_rl import import_nemo_rl

        print_imported(lambda: import_nemo_rl(recipe, overrides or []))


@app.command()
def doctor(
    python: Annotated[
        list[str] | None, typer.Option(help="An interpreter that has a backend; may be repeated.")
    ] = None,
) -> None:
    """Show the devices, backends and transports that can be used here, and how to install the others."""
    with reported():
        from pitstop.cli.doctor import doctor

        doctor(python or [])


@app.command("eval")
def evaluate(
    target: Annotated[str, typer.Argument(metavar="TARGET", help="A run, a checkpoint, a config or a model.")],
    overrides: Overrides = None,
    step: Step = None,
    greedy: Annotated[bool, typer.Option("--greedy", help="One sample for each task, at temperature 0.")] = False,
    judge: Annotated[str | None, typer.Option(help="The reward that decides a pass. By default, the first.")] = None,
    threshold: Annotated[float | None, typer.Option(help="The least of it that passes. By default, 1.")] = None,
    save: Annotated[Path | None, typer.Option(metavar="FILE", help="A new file for the samples.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the results as JSON.")] = False,
) -> None:
    """Measure a model on validation tasks: the mean reward, avg@k and pass@k, with 95% intervals."""
    with reported():
        from pitstop.cli.evaluate import evaluate

        settings = [*(overrides or []), *(["eval.samples=1", "eval.temperature=0"] if greedy else [])]
        passing = {"eval.pass_reward": judge, "eval.pass_threshold": threshold}
        settings += [f"{key}={value}" for key, value in passing.items() if value is not None]
        evaluate(target, settings, step, save, as_json)


@app.command()
def export(
    source: Annotated[Path, typer.Argument(metavar="RUN", help="A run's folder, or one of its checkpoints.")],
    out: Annotated[Path, typer.Argument(metavar="FOLDER", help="New, or empty.")],
    step: Step = None,
    quantization: Annotated[Literal["fp8"] | None, typer.Option(help="Write it as an FP8 engine holds it.")] = None,
) -> None:
    """Write a run's model as a plain Hugging Face folder, with its tokenizer and chat template."""
    with reported():
        from pitstop.cli.export import export

        print(f"{export(source, out, step, quantization)} is now also in {out}")


@app.command()
def fleet(
    run: Annotated[Path, typer.Argument(metavar="RUN", help="The folder of a run that is going on this machine.")],
    join: Annotated[list[str] | None, typer.Option(metavar="URL", help="A server from `pitstop serve`.")] = None,
    leave: Annotated[list[str] | None, typer.Option(metavar="NAME", help="A replica's name or URL.")] = None,
) -> None:
    """List a running job's replicas, and let replicas join or leave it."""
    with reported():
        from pitstop.controller.admin import change_fleet

        for each in asyncio.run(change_fleet(run, join or [], leave or [])):
            state = f"serving {each.load} samples" if each.serving else "out of service"
            print(f"{each.name}  {each.url}  {state}, {each.restarts} restarts")


@app.command()
def report(
    runs: Annotated[list[Path], typer.Argument(metavar="RUN...", help="The folders of runs, finished or not.")],
    out: Annotated[Path | None, typer.Option(metavar="PAGE", help="By default, in the first run's folder.")] = None,
    step: Annotated[
        list[str] | None, typer.Option(metavar="N[-M]", help="Hold only the samples of these steps.")
    ] = None,
    search: Annotated[str, typer.Option(metavar="TEXT", help="Hold only the groups that have this text.")] = "",
) -> None:
    """Write one web page about a run, or about several side by side."""
    with reported():
        from pitstop.report.page import write_page
        from pitstop.report.samples import Selection

        print(write_page(runs, out, Selection.parsed(step or [], search)))


@app.command()
def serve(
    model: Annotated[str, typer.Argument(metavar="MODEL", help="A Hugging Face folder or hub name.")],
    args: Annotated[list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", help="The engine's own.")] = None,
    engine: Annotated[str, typer.Option(help="Such as builtin, sglang or vllm.")] = "builtin",
    python: Annotated[str | None, typer.Option(help="The interpreter that has the engine.")] = None,
    tp: Annotated[int, typer.Option(min=1, help="Tensor-parallel ranks.")] = 1,
    dp: Annotated[int | None, typer.Option(min=1, help="Data-parallel groups of them; by default ep / tp.")] = None,
    ep: Annotated[int, typer.Option(min=1, help="Sets into which the ranks divide an MoE's experts.")] = 1,
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 lets the OS choose.")] = 0,
    device: Literal["auto", "cpu", "cuda"] = "auto",
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = "auto",
    quantization: Annotated[Literal["fp8"] | None, typer.Option(help="Generate in FP8, on vllm or sglang.")] = None,
    images: Annotated[bool, typer.Option("--images", help="Load the vision tower, and take images.")] = False,
    logs: Annotated[Path | None, typer.Option(help="A folder in which to keep the engine's log.")] = None,
) -> None:
    """Serve a model whose weights `pitstop push` can replace, until Ctrl-C."""
    with reported():
        from pitstop.config.load import absolute_if_path, engine_args
        from pitstop.config.schema import EngineConfig

        python = absolute_if_path("engine.python", python) if python else None
        layout: dict[str, Any] = {"tp": tp, "ep": ep} | ({"dp": dp} if dp else {})
        settings = EngineConfig(
            backend=engine or "builtin",
            python=python,
            quantization=quantization,
            args=engine_args(args or []),
            **layout,
        )
        from pitstop.cli.serve import serve

        serve(
            absolute_if_path("model", model),
            settings,
            name=model,
            device=device,
            dtype=dtype,
            host=host,
            port=port,
            images=images,
            logs=logs,
        )


@app.command()
def push(
    checkpoint: Annotated[str, typer.Argument(metavar="CHECKPOINT", help="A Hugging Face folder or hub name.")],
    to: Annotated[list[str], typer.Option(metavar="URL...", help="The servers.")],
    # An option takes a fixed number of values, so the URLs after the first arrive as arguments.
    more: Annotated[list[str] | None, typer.Argument(metavar="[URL]...", hidden=True)] = None,
    transport: Annotated[str, typer.Option(help="Such as shm or nixl.")] = "auto",
    timeout: Annotated[float, typer.Option(min=1, max=1e6, help="Seconds to wait for each step.")] = 300,
) -> None:
    """Replace the weights of running servers, without failing a request."""
    with reported():
        from pitstop.cli.push import push
        from pitstop.config.load import absolute_if_path

        push(absolute_if_path("model", checkpoint), to + (more or []), transport, timeout)


@app.command()
def verify(
    checkpoint: Annotated[str, typer.Argument(metavar="CHECKPOINT", help="A Hugging Face folder, hub name or run.")],
    at: Annotated[list[str], typer.Option(metavar="URL...", help="The servers.")],
    more: Annotated[list[str] | None, typer.Argument(metavar="[URL]...", hidden=True)] = None,
    step: Step = None,
    prompts: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Prompts that may be in the servers' caches, one a line.")
    ] = None,
    logprobs: Annotated[
        bool, typer.Option("--logprobs", help="Also run the checkpoint on this CPU, and compare logprobs.")
    ] = False,
    timeout: Annotated[float, typer.Option(min=1, max=1e6, help="Seconds to wait for each comparison.")] = 300,
) -> None:
    """Say whether running servers serve a checkpoint, and if not, what differs. Changes nothing on them.

    Exits with 0 if they do, 1 if one differs, 2 after an error, and 3 if it cannot tell.
    """
    with reported(code=2):
        from pitstop.cli.verify import verify
        from pitstop.config.load import absolute_if_path

        try:
            code = verify(absolute_if_path("model", checkpoint), at + (more or []), step, prompts, logprobs, timeout)
        except (PitstopError, OSError):
            raise
        except Exception:  # Python would exit with 1, which here says that a server differs
            traceback.print_exc()
            code = 2
    raise typer.Exit(code)

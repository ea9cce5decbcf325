"""`pitstop serve` runs one engine replica that can be refitted, with no trainer."""

import asyncio
import os
import signal
import socket
import tempfile
from dataclasses import asdict
from pathlib import Path

import torch

from pitstop import rpc
from pitstop.backends import find_backend
from pitstop.config.layout import ReplicaLayout
from pitstop.config.schema import EngineConfig
from pitstop.controller.preflight.servers import check_serves
from pitstop.controller.preflight.vision import check_family
from pitstop.errors import InputError
from pitstop.launch.auth import token_file, user_token
from pitstop.launch.commands import command
from pitstop.launch.interpreters import check_interpreter
from pitstop.launch.local import LocalLauncher
from pitstop.launch.placement import Assignment, this_machine, threads_for
from pitstop.messages import EngineSpec
from pitstop.models.huggingface import download_model, inspect_model
from pitstop.models.tensors import check_fits
from pitstop.protocols import Command


def serve(
    model: str,
    settings: EngineConfig,
    *,
    name: str,
    device: str,
    dtype: str,
    host: str,
    port: int,
    images: bool,
    logs: Path | None,
) -> None:
    """Serves until SIGINT or SIGTERM. `model` is an absolute path or a hub name, and clients call it `name`."""
    engine = find_backend("engine", settings.backend)
    check_interpreter(settings.python, "--python", engine.requires)
    _check_address(host, port)
    token = user_token(create=True)
    info = inspect_model(model)
    if images:
        check_family(info, "engine", settings.backend, "--images asks for images", "--engine")
    gpus = _gpus(device, settings.layout)
    if dtype == "auto":
        quantised = settings.quantization or getattr(info.config, "quantization_config", None)
        dtype = "bfloat16" if gpus or quantised else "float32"
    check_serves(engine, settings, info, dtype, gpus)
    folder = download_model(model)
    check_fits(Path(folder), dtype)
    spec = EngineSpec(
        model=folder,
        dtype=dtype,
        quantization=settings.quantization,
        **asdict(settings.layout),
        gpus=gpus,
        args=settings.args,
        host=host,
        port=port,
        text=True,
        tower=images,
        name=name,
    )
    assignment = Assignment(this_machine(), gpus, settings.layout.ranks)
    threads = threads_for(assignment, [assignment])
    to_run = command(f"{settings.backend}-{os.getpid()}", settings.python, engine.module, spec, token, threads)
    if logs:
        logs.mkdir(parents=True, exist_ok=True)
    asyncio.run(_until_stopped(to_run, logs, settings.timeout_s))


def _check_address(host: str, port: int) -> None:
    """Gives a quick answer only. The server binds the port itself, and fails if it has been taken since."""
    try:
        socket.create_server((host, port)).close()
    except OSError as error:
        raise InputError(f"cannot listen on {host}:{port}: {error.strerror}") from None


def _gpus(device: str, layout: ReplicaLayout) -> list[int]:
    seen = torch.cuda.device_count()
    if device == "cpu" or (device == "auto" and not seen):
        return []
    if layout.ranks > seen:
        raise InputError(f"{layout} needs {layout.ranks} GPUs, and {seen} can be seen; lower it or use --device cpu")
    return list(range(layout.ranks))


async def _until_stopped(to_run: Command, logs: Path | None, timeout_s: float) -> None:
    serving = asyncio.create_task(_supervise(to_run, logs, timeout_s))
    for stop in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(stop, serving.cancel)
    await asyncio.wait([serving])
    if not serving.cancelled():
        serving.result()


async def _supervise(to_run: Command, logs: Path | None, timeout_s: float) -> None:
    with tempfile.TemporaryDirectory(prefix="pitstop-serve-") as scratch:
        folder = logs or Path(scratch)
        print(f"starting the server; its log is in {folder}", flush=True)
        async with LocalLauncher(folder) as launcher:
            server = await launcher.start(to_run, timeout_s)
            print(
                f"requests need the token in {token_file() or rpc.TOKEN_VARIABLE}\nserving at {server.url}", flush=True
            )
            await server.failure()

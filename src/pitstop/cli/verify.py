"""`pitstop verify` says whether running servers serve a checkpoint, and if not, what differs."""

import asyncio
import sys
from collections.abc import Sequence
from pathlib import Path

from pitstop import rpc
from pitstop.cli.export import trained_model
from pitstop.controller.checkpoint import is_checkpoint
from pitstop.diagnosis.checkpoint import Checkpoint
from pitstop.diagnosis.examination import Examination
from pitstop.diagnosis.findings import Outcome, gravest, table
from pitstop.diagnosis.prompts import read_prompts
from pitstop.errors import InputError, PitstopError
from pitstop.fleet.discovery import distinct
from pitstop.launch.addresses import host_for
from pitstop.launch.auth import token_file, user_token
from pitstop.run_folder import is_run

ERROR = 2
_EXIT_CODES = {Outcome.SAME: 0, Outcome.DIFFERS: 1, Outcome.UNKNOWN: 3}
_VERDICTS = {
    Outcome.SAME: "serves the checkpoint",
    Outcome.DIFFERS: "DIFFERS from the checkpoint",
    Outcome.UNKNOWN: "shows no difference, but is not proven to serve the checkpoint",
}


def verify(
    name: str, urls: Sequence[str], step: int | None, prompts: Path | None, logprobs: bool, timeout_s: float
) -> int:
    """Prints what it finds on each server, and returns the exit code. `name` is an absolute path or a hub name."""
    urls = distinct(urls)
    host_for(urls, "--at")
    file = token_file()
    token = "none" if file and not file.exists() else user_token(create=False)  # others' servers may need none
    if is_run(Path(name)) or is_checkpoint(Path(name)):
        name = str(trained_model(Path(name), step))
    elif step is not None:
        raise InputError(f"--step chooses among a run's checkpoints, and {name} is not a run")
    checkpoint = Checkpoint(name)
    given = read_prompts(prompts, checkpoint) if prompts else []

    async def examine() -> int:
        outcomes, failed = [], False
        async with rpc.session() as session:
            examination = Examination(checkpoint, session, token, timeout_s, given, logprobs)
            for url in urls:  # in turn, so that a fleet is never held up all at once
                try:
                    server, findings = await examination.of(url)
                except PitstopError as error:
                    print(f"error: {url}: {error}", file=sys.stderr, flush=True)
                    failed = True
                    continue
                outcomes.append(gravest(finding.outcome for finding in findings))
                print(f"{server} {_VERDICTS[outcomes[-1]]}\n{table(findings)}", flush=True)
        return ERROR if failed else _EXIT_CODES[gravest(outcomes)]

    return asyncio.run(examine())

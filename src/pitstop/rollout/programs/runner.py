"""Runs programs under the keeper, with the user's environment variables but none of their secrets."""

import asyncio
import json
import os
import re
import shutil
import socket
import subprocess
import sys
from contextlib import suppress
from dataclasses import dataclass

from pitstop.config.schema import Config
from pitstop.errors import InputError
from pitstop.rollout.programs import keeper
from pitstop.rpc import TOKEN_VARIABLE

_SECRET = re.compile(r"API_?KEY|(KEY|TOKEN|SECRET|PASSWORD|CREDENTIALS)$", re.IGNORECASE)
_SHOWN_LINES, _CLEANUP_S = 20, 2.0


@dataclass(frozen=True)
class Ending:
    """Holds what a program has left behind."""

    failure: str  # in words to follow its name, or empty if it exited with code 0
    output: str = ""  # the end of it
    reward: str | None = None  # the start of its reward file

    @property
    def last_lines(self) -> str:
        """Returns the end of its output, to follow an error's text."""
        return "".join(f"\n  | {line}" for line in self.output.strip().splitlines()[-_SHOWN_LINES:])


def found_program(name: str, key: str) -> str:
    """Returns the absolute path of the program that the config's `key` names."""
    if path := shutil.which(name):
        return os.path.abspath(path)  # noqa: PTH100  # an environment's python is a link, and must stay one
    if os.path.isfile(name):  # noqa: PTH113
        raise InputError(f"{key} runs {name}, which is not executable; put its interpreter first, or run chmod +x")
    raise InputError(f"{key} runs {name}, which {'does not exist' if '/' in name else 'is not on the PATH'}")


class ProgramRunner:
    """Runs each program in a temporary folder of its own. The first one starts a keeper, which all then share."""

    def __init__(self, config: Config) -> None:
        passed = config.environment.pass_env
        if TOKEN_VARIABLE in passed:
            raise InputError(f"environment.pass_env cannot pass {TOKEN_VARIABLE}, which opens all the run's servers")
        if unset := [name for name in passed if name not in os.environ]:  # only a name is shown, never a value
            raise InputError(f"environment.pass_env names {re.split('[^A-Za-z0-9_]', unset[0])[0]}, which is not set")
        self._variables = {
            name: value
            for name, value in os.environ.items()
            if name in passed or not (_SECRET.search(name) or name == config.judge.key_variable)
        }
        self._control: socket.socket | None = None

    def close(self) -> None:
        """Lets the keeper go, as the end of this process does too."""
        if self._control:
            self._control.close()
            self._control = None

    async def run(self, argv: list[str], variables: dict[str, str], stdin: int) -> Ending:
        """Returns once the program has exited, and its descendants and its folder are gone. Cancelling kills it."""
        ours, theirs = socket.socketpair()
        with ours:
            with theirs:
                self._hand_over([theirs.fileno(), stdin])
            reader, writer = await asyncio.open_unix_connection(sock=ours)
            try:
                writer.write(json.dumps({"argv": argv, "env": self._variables | variables}).encode() + b"\n")
                return Ending(**json.loads(await reader.readline()))
            except (ConnectionError, json.JSONDecodeError):
                return Ending("has lost the process that kept it")
            except asyncio.CancelledError:
                with suppress(OSError):  # which a timeout is too
                    ours.shutdown(socket.SHUT_WR)
                    await asyncio.wait_for(reader.readline(), _CLEANUP_S)
                raise
            finally:
                writer.transport.abort()

    def _hand_over(self, descriptors: list[int]) -> None:
        if self._control:
            with suppress(ConnectionError):  # the keeper was killed
                socket.send_fds(self._control, [b"."], descriptors, socket.MSG_NOSIGNAL)
                return
        self.close()
        self._control, theirs = socket.socketpair()
        with theirs:
            argv = [sys.executable, "-I", "-S", keeper.__file__]
            subprocess.run(
                argv,
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                env=self._variables,
                start_new_session=True,
                check=True,
            )
        socket.send_fds(self._control, [b"."], descriptors, socket.MSG_NOSIGNAL)

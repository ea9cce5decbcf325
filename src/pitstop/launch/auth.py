"""Finds the token of the servers that `pitstop serve` starts: the environment's, or else one kept for this user."""

import os
import secrets
import tempfile
from contextlib import suppress
from pathlib import Path

from pitstop.errors import InputError
from pitstop.rpc import TOKEN_VARIABLE


def token_file() -> Path | None:
    """Returns the file that keeps the user's token, or None when the environment has it."""
    if os.environ.get(TOKEN_VARIABLE):
        return None
    return Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state") / "pitstop/token"


def user_token(create: bool) -> str:
    if (path := token_file()) is None:
        return checked_token(os.environ[TOKEN_VARIABLE], TOKEN_VARIABLE)
    if not path.exists():
        if not create:
            raise InputError(f"set {TOKEN_VARIABLE} to the servers' token; `pitstop serve` has left none in {path}")
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        # Linked into place, so that servers which start together all read the first one, and never half of it.
        with tempfile.NamedTemporaryFile("w", dir=path.parent) as draft, suppress(FileExistsError):
            print(secrets.token_hex(16), file=draft, flush=True)
            os.link(draft.name, path)
    if path.stat().st_mode & 0o077:
        raise InputError(f"other users have access to {path}; delete it, or run chmod 600 on it")
    return checked_token(path.read_text(errors="replace").strip(), str(path))


def checked_token(token: str, source: str) -> str:
    if not (token and all("!" <= character <= "~" for character in token)):
        raise InputError(f"{source} must hold a token of printable ASCII characters, without spaces")
    return token

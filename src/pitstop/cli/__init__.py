"""Implements the `pitstop` command. `app` declares the arguments, and each other module carries out one command."""

from pitstop.cli.app import app


def main() -> None:
    app(prog_name="pitstop")

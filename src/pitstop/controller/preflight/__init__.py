"""Checks and decides all that it can before a process starts. `pitstop check` prints the result."""

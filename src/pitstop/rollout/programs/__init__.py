"""Runs the agents that are other programs: a command in any language, or a verifiers taskset under its own Python."""

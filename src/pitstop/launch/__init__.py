"""Launchers start and supervise the commands of a run."""

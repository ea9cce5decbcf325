"""Describes which boxes lie where, and plans who sends them to whom. Nothing here does I/O."""

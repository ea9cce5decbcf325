"""Decides whether a command may go on with a stored run, and from which checkpoint."""

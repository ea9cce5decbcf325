"""Turns another framework's recipe into a config, and accounts for each of its settings."""

"""Finds out why a server does not compute what a checkpoint or a trainer does. It only reads."""

"""Reads tasks from the files that users keep."""

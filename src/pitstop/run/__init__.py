"""Puts a run together: checks it, places it, starts its processes and hands them to the controller."""

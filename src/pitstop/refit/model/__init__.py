"""Finds the boxes that a model holds, and learns where its loader would put each one."""

"""Holds the cases of benchmarks/refit.py."""

"""The cases of benchmarks/refit.py."""

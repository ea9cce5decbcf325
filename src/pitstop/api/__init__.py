"""Holds the entry points for Python programs. The `pitstop` package exports them."""

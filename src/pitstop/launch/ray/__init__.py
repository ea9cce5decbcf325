"""Runs commands on the nodes of a Ray cluster. Ray places them and carries their logs, and nothing else."""

from importlib.util import find_spec

from pitstop.errors import InputError

if not find_spec("ray"):
    raise InputError("this launcher needs Ray; install the version that the cluster runs")

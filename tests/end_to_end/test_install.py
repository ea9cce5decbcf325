"""Pitstop installed outside the checkout, beside the libraries of this environment."""

import os
import subprocess
import sys
import sysconfig

import pytest

from tests.support.cluster import ROOT
from tests.support.runs import assert_learned, train, write_project

pytestmark = pytest.mark.slow
ENV = os.environ | {"PYTHONPATH": ""}
WHEEL = ["-m", "pip", "wheel", "--quiet", "--no-deps", "--no-index", "--no-build-isolation", "--wheel-dir"]


def run(*arguments):
    return subprocess.run(arguments, env=ENV, check=True, stdout=subprocess.PIPE, text=True).stdout.strip()


@pytest.mark.parametrize("source", ["wheel", pytest.param("git", marks=pytest.mark.all)])
def test_an_installed_pitstop_trains(source, tmp_path, model_folder):
    if source == "git" and not (ROOT / ".git").exists():
        pytest.skip("not a git checkout")
    run(sys.executable, *WHEEL, tmp_path, f"git+file://{ROOT}" if source == "git" else ROOT)

    run(sys.executable, "-m", "venv", "--without-pip", tmp_path / "env")
    python = tmp_path / "env/bin/python"
    run(sys.executable, "-m", "pip", "--python", python, "install", "--quiet", "--no-deps", *tmp_path.glob("*.whl"))
    # A path file lends the libraries without their own path files, one of which points at the checkout.
    [site] = tmp_path.glob("env/lib/*/site-packages")
    (site / "libraries.pth").write_text(sysconfig.get_path("purelib"))
    assert run(python, "-P", "-c", "import pitstop; print(pitstop.__file__)").startswith(str(site))
    advice = run(python, "-P", "-c", "from pitstop.launch.interpreters import own_source; print(own_source())")
    assert advice == next(tmp_path.glob("*.whl")).as_uri()

    project = write_project(tmp_path, model_folder())
    assert_learned(project, train(project, "device=cpu", command=[tmp_path / "env/bin/pitstop"], env=ENV), "shm")

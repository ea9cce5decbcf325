"""Makes an environment on an offline GPU host, from this Python's packages and the archives of `pack.py`.

    python3 tests/rigs/offline/install.py ENVIRONMENT ARCHIVE...
    ENVIRONMENT/bin/python -m pytest -m gpu -k "not nixl" tests/{engines,refit,trainers,end_to_end/test_train_gpu.py}

Other tests import packages that the archives lack. Run it again to add archives that arrive later.
"""

import site
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parents[3]


def install(environment, archives):
    venv.create(environment, symlinks=True)
    packages = Path(sysconfig.get_path("purelib", "venv", {"base": environment}))
    lines = [
        str(ROOT / "src"),
        *(f"import site; site.addsitedir({folder!r})" for folder in site.getsitepackages()),
        'import os; os.environ.setdefault("VLLM_USE_FLASHINFER_SAMPLER", "0")',  # FlashInfer is too large to carry
    ]
    (packages / "host.pth").write_text("\n".join(lines) + "\n")
    unpacking = [subprocess.Popen([sys.executable, "-m", "tarfile", "--extract", each, packages]) for each in archives]
    return max((process.wait() for process in unpacking), default=0)


if __name__ == "__main__":
    sys.exit(install(Path(sys.argv[1]).resolve(), sys.argv[2:]))

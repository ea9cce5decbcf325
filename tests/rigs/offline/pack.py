"""Packs the backends for a GPU host that has torch, transformers and pytest, but no package index.

    .venv/bin/python tests/rigs/offline/pack.py FOLDER

Each archive is under 50 MiB. On the host, `install.py` makes an environment from them. They are for Python 3.12 on
x86-64, and vLLM keeps only its kernels for Hopper. This needs `strip` and `readelf`.
"""

import argparse
import fnmatch
import re
import struct
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[2]
GLIBC_MINORS = (17, 24, 27, 28, 31, 34, 35, 39)
HOPPER = 90
ARCHIVES = {
    "vllm": ["vllm==0.33.0"],
    "sglang": ["sglang==1.0.1"],
    "libraries": ["megatron-core==0.19.2", "--requirement", HERE / "requirements.txt"],
    "peers": ["trl==1.16.0", "liger-kernel==0.8.7"],  # for benchmarks.step
}
# The tests reach none of these: kernels for other GPUs and models, front ends in Rust, and the projects' own tests.
LEFT_OUT = [
    *(f"vllm/*{kernel}*" for kernel in ("_vllm_fa2_C", "_deepselect_C", "_flashkda_C", "_qutlass_C")),
    *(f"vllm/third_party/{library}/*" for library in ("deep_gemm", "fmha_sm100")),
    *("vllm/*_flashmla*.so", "vllm/vllm-rs", "vllm/*.jpg"),
    *("sglang/srt/*rust*/*.so", "sglang/test/*", "sglang/multimodal_gen/*"),
    *("zstandard/_cffi*.so", "mistral_common/data/tekken_2407*", "pycountry/locales/*"),
]


def pip(*arguments):
    subprocess.run([sys.executable, "-m", "pip", "--quiet", *map(str, arguments)], check=True)


def download(requirements, folder):
    platforms = ["manylinux1", "manylinux2014", *(f"manylinux_2_{minor}" for minor in GLIBC_MINORS)]
    target = ["--python-version=3.12", *(f"--platform={platform}_x86_64" for platform in platforms)]
    pip("download", "--no-deps", "--only-binary=:all:", *target, "--dest", folder, *requirements)


def unpack(wheel, site):
    with zipfile.ZipFile(wheel) as archive:
        kept = (name for name in archive.namelist() if not any(fnmatch.fnmatch(name, each) for each in LEFT_OUT))
        archive.extractall(site, kept)


def gpu_code(data, start, end):
    """Yields each fat binary of a section as a list of (is machine code, architecture, offset, length)."""
    while (start := data.find(struct.pack("<I", 0xBA55ED50), start, end)) >= 0:
        header, size = struct.unpack_from("<HQ", data, start + 6)
        entry, start, entries = start + header, start + header + size, []
        while entry < start:
            kind, header, length, architecture = struct.unpack_from("<H2xIQ12xI", data, entry)
            entries.append((kind == 2, architecture, entry + header, length))
            entry += header + length
        yield entries


def keep_only_hopper(library):
    """Overwrites the code for other GPUs with zeros, which take no room once they are compressed."""
    subprocess.run(["strip", library], check=True)
    sections = subprocess.check_output(["readelf", "--sections", "--wide", library], text=True)
    if found := re.search(r" \.nv_fatbin +PROGBITS +\w+ (\w+) (\w+)", sections):
        data, start = bytearray(library.read_bytes()), int(found[1], 16)
        for entries in gpu_code(data, start, start + int(found[2], 16)):
            compiled = [entry for entry in entries if entry[:2] == (True, HOPPER)]
            needed = compiled or [entry for entry in entries if not entry[0] and entry[1] <= HOPPER]  # PTX
            for _, _, offset, length in set(entries) - set(needed):
                data[offset : offset + length] = bytes(length)
        library.write_bytes(data)


def pack(name, destination):
    with tempfile.TemporaryDirectory() as scratch:
        wheels, site = Path(scratch, "wheels"), Path(scratch, "site")
        download(ARCHIVES[name], wheels)
        if name == "libraries":  # Pitstop's wheel is for its entry points: the host runs the source beside the tests
            pip("wheel", "--no-deps", "--no-build-isolation", "--wheel-dir", wheels, ROOT, HERE.parent / "sglang-gpu")
        for wheel in wheels.iterdir():
            unpack(wheel, site)
        for library in site.glob("vllm/**/*.abi3.so"):
            keep_only_hopper(library)
        compress = "--use-compress-program=xz --lzma2=preset=2,dict=64MiB"
        archive = destination / f"{name}.tar.xz"
        subprocess.run(["tar", "--create", compress, "--exclude=./pitstop", "-f", archive, "-C", site, "."], check=True)
    print(f"{archive}: {archive.stat().st_size / 2**20:.0f} MiB")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--only", nargs="+", choices=ARCHIVES, default=ARCHIVES)
    options = parser.parse_args()
    options.folder.mkdir(parents=True, exist_ok=True)
    for name in options.only:
        pack(name, options.folder.resolve())

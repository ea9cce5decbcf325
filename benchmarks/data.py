"""Seconds and memory to read tasks, by format and number of rows, beside `datasets` turning the same file into rows.

python -m benchmarks.data
python -m benchmarks.data images
"""

import csv
import io
import json
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import datasets
import numpy as np
import PIL.Image

from pitstop.config.schema import DataConfig
from pitstop.tasks.data.dataset import read_tasks


def write(path, count):
    rows = [
        {"prompt": f"A shop has {n} apples and sells 3. How many are left?", "answer": f"{n - 3}"} for n in range(count)
    ]
    if path.suffix == ".parquet":
        datasets.Dataset.from_list(rows).to_parquet(path)
    elif path.suffix == ".csv":
        with path.open("w", newline="") as file:
            csv.writer(file).writerows([rows[0].keys(), *(row.values() for row in rows)])
    else:
        path.write_text(json.dumps(rows) if path.suffix == ".json" else "\n".join(map(json.dumps, rows)))


def write_images(path, count=10_000):
    """Each row has a JPEG of its own, as bytes. A comment in it makes it differ."""
    coarse = PIL.Image.fromarray(np.random.default_rng(0).integers(0, 256, (60, 80, 3), np.uint8))
    coarse.resize((640, 480)).save(file := io.BytesIO(), "JPEG", comment="00000000")

    def rows():
        for n in range(count):
            yield {
                "prompt": "<image>What?",
                "images": [{"bytes": file.getvalue().replace(b"00000000", b"%08d" % n, 1)}],
            }

    datasets.Dataset.from_generator(rows, cache_dir=f"{path}.made").to_parquet(path, batch_size=100)


def measure(reader, path):
    """In a process of its own, whose peak is then the reader's."""
    load = {".csv": datasets.Dataset.from_csv, ".parquet": datasets.Dataset.from_parquet}
    before, began = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, time.perf_counter()
    if reader == "Pitstop":
        rows = read_tasks(path, DataConfig(train=str(path)))
    else:
        rows = load.get(path.suffix, datasets.Dataset.from_json)(str(path), cache_dir=f"{path}.cache").to_list()
    seconds, peak = time.perf_counter() - began, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before
    size = path.stat().st_size / 1e6
    print(f"{path.suffix} {len(rows):,} rows, {size:.0f} MB: {reader} {seconds:.1f} s, {peak * 1024 / 1e6:.0f} MB")


def run_jobs(path, writing):
    for job in (writing, "Pitstop", "datasets"):
        subprocess.run([sys.executable, "-m", "benchmarks.data", job, path], check=True)


def main():
    for name in ("tasks.jsonl", "tasks.json", "tasks.csv", "tasks.parquet"):
        for count in (100_000, 1_000_000):
            with tempfile.TemporaryDirectory() as folder:
                run_jobs(Path(folder, name), str(count))


if __name__ == "__main__":
    datasets.disable_progress_bars()
    match sys.argv[1:]:
        case ["images"]:
            with tempfile.TemporaryDirectory() as folder:
                run_jobs(Path(folder, "images.parquet"), "images")
        case ["images", path]:
            write_images(Path(path))
        case [count, path] if count.isdecimal():
            write(Path(path), int(count))
        case [reader, path]:
            measure(reader, Path(path))
        case _:
            main()

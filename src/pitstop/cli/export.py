"""Finds the trained weights in a run, its best/ or a checkpoint, and copies them out as a plain Hugging Face folder."""

import shutil
import tempfile
from pathlib import Path

from pitstop.controller.checkpoint import DAMAGE, checkpoints_of, is_checkpoint, step_of, verify
from pitstop.errors import InputError
from pitstop.models.quantization import write_quantised
from pitstop.run_folder import is_best, is_run, read_marker


def trained_model(source: Path, step: int | None = None) -> Path:
    """Returns the folder of the weights, by default a run's newest. A checkpoint's are verified first."""
    if is_best(source) and step is None:
        return source
    if is_run(source):
        found = {step_of(folder): folder for folder in checkpoints_of(source) if is_checkpoint(folder)}
        if step is None and (source / "model").is_dir() and (read_marker(source).finished or not found):
            return source / "model"
        if not found:
            raise InputError(f"the run in {source} has no checkpoint; checkpoint_every sets how often one is written")
        if step is not None and step not in found:
            raise InputError(f"{source} has no checkpoint of step {step}, only of {', '.join(map(str, found))}")
        source = found[max(found) if step is None else step]
    elif not (is_checkpoint(source) or is_best(source)):
        raise InputError(f"{source} is neither a run's folder, nor its best/ or one of its checkpoints/step-NNNNNN")
    elif step is not None:
        raise InputError(f"--step chooses among a run's checkpoints, and {source} has only one model")
    try:
        verify(source, "model/")
    except DAMAGE as error:
        raise InputError(f"the checkpoint {source} is damaged ({error}); choose another with --step") from None
    return source / "model"


def export(source: Path, out: Path, step: int | None = None, quantization: str | None = None) -> Path:
    """Copies the weights to `out`, which appears whole or not at all. Returns the folder that it copied."""
    if out.exists() and not (out.is_dir() and not any(out.iterdir())):
        raise InputError(f"{out} already exists; choose a new or empty folder")
    model = trained_model(source, step)
    if out.resolve().is_relative_to(model.parent.resolve() if is_checkpoint(model.parent) else model.resolve()):
        raise InputError(f"{out} is inside what it would copy; choose another folder")
    out.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=out.parent, prefix=f".{out.name}-") as scratch:
        draft = Path(scratch, "model")
        if quantization:
            write_quantised(model, draft)
        else:
            shutil.copytree(model, draft)
        if not model.is_dir():
            raise InputError(f"the run replaced {model} while it was being copied; try again")
        draft.replace(out.absolute())
    return model

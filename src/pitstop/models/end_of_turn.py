"""Makes a saved model stop at the token with which it has learned to end a reply."""

import json
from pathlib import Path


def add_end_of_turn(folder: Path, token: int) -> None:
    """Adds the token to those in generation_config.json, where a base model often has only its end of text."""
    path = folder / "generation_config.json"
    generation = json.loads(path.read_bytes()) if path.exists() else {}
    ids = generation.get("eos_token_id")
    if ids is None:
        config = json.loads((folder / "config.json").read_bytes())
        ids = config.get("eos_token_id", config.get("text_config", {}).get("eos_token_id"))
    ids = [each for each in (ids if isinstance(ids, list) else [ids]) if each is not None]
    if token not in ids:
        generation.pop("_from_model_config", None)  # it no longer is
        path.write_text(json.dumps(generation | {"eos_token_id": [*ids, token]}, indent=2) + "\n")

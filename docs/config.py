"""Writes the table of keys in config.md from the schema, src/pitstop/config/schema.py.

python docs/config.py
"""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pitstop.config.schema import Config

KINDS = {"string": "text", "integer": "integer", "number": "number", "boolean": "true or false", "object": "table"}
BOUNDS = {"minimum": "≥", "exclusiveMinimum": ">", "maximum": "≤", "exclusiveMaximum": "<"}


def updated(page: str) -> str:
    schema = Config.model_json_schema()
    table = ["| Key | Takes | Default | Meaning |\n|---|---|---|---|\n"]
    keys = dict(keys_of(schema, schema["$defs"]))
    for key, field in keys.items():
        if "description" not in field:
            raise SystemExit(f"describe {key} in a docstring below it")
        meaning, _, stated = " ".join(field["description"].split()).partition(" Default: ")
        if (inherited := key.replace("teacher.", "engine.")) != key and keys.get(inherited) == field:
            meaning = f"Does for the teacher's servers what `{inherited}` does for the policy's."
        table.append(f"| `{key}` | {takes(field)} | {stated.removesuffix('.') or default(field)} | {meaning} |\n")
    return re.sub(r"^\| Key \|.*\n(\|.*\n)*", lambda _: "".join(table), page, count=1, flags=re.MULTILINE)


def keys_of(section: dict[str, Any], sections: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, field in section["properties"].items():
        if "$ref" in field:
            yield from keys_of(sections[field["$ref"].rpartition("/")[2]], sections, f"{name}.")
        else:
            yield prefix + name, field


def takes(field: dict[str, Any]) -> str:
    if "anyOf" in field:
        return " or ".join(takes(option) for option in field["anyOf"] if option.get("type") != "null")
    if "enum" in field or "const" in field:
        return ", ".join(f"`{choice}`" for choice in field.get("enum") or [field["const"]])
    if field["type"] == "array":
        return f"list of {takes(field['items'])}"
    bounds = [f"{sign} {field[name]:,.10g}" for name, sign in BOUNDS.items() if name in field]
    return f"{KINDS[field['type']]} {', '.join(bounds)}".strip()


def default(field: dict[str, Any]) -> str:
    if "default" not in field:
        return "required"
    value = field["default"]
    if value in (None, [], {}):
        return "none"
    return f"`{value if isinstance(value, str) else json.dumps(value)}`"


if __name__ == "__main__":
    path = Path(__file__).with_suffix(".md")
    path.write_text(updated(path.read_text()))

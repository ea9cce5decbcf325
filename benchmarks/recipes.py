"""Counts the recipes in a checkout of verl or NeMo RL that `pitstop import` converts, and says what stops the others.

    python benchmarks/recipes.py verl CHECKOUT [RECIPE ...]
    python benchmarks/recipes.py nemo-rl CHECKOUT [RECIPE ...]

A recipe is a path inside the checkout. By default, they are all the RL recipes under `examples/` that need neither
NeMo Gym nor an NPU.

verl's recipes are shell scripts, and this runs them to learn their arguments. Each runs in a scratch folder and a
network namespace of its own, with no commands but a few that only print. That is no defence against a hostile script,
so name only a checkout that you trust. It needs `unshare` and user namespaces.
"""

import argparse
import re
import shutil
import subprocess
import tempfile
from collections import Counter
from pathlib import Path

from pitstop.errors import InputError
from pitstop.importers.conversion import RecipeError
from pitstop.importers.nemo_rl import import_nemo_rl
from pitstop.importers.nemo_rl.recipe import read_recipe
from pitstop.importers.verl import import_verl

OUTCOMES = ("converts", "converts without a speed-up", "refused")
LAUNCHER = (
    '#!/bin/sh\ncase " $* " in *" -m verl."*) printf "%s\\0" "$@" > "$HOME/arguments";; *" -c "*) exit 1;; esac\n'
)
# Scripts leave these to their user.
VARIABLES = {"HDFS_ROOT": "/data", "DATA_ROOT": "/data", "RAY_DATA_HOME": "/data", "LORA_ADAPTER_PATH": "/data/adapter"}
VARIABLES |= {"INFER_BACKEND": "vllm", "KIMI_K2_6_MODEL_PATH": "/data/kimi"}


def arguments_of(script, variables=VARIABLES):
    """Returns the arguments that a script gives to verl."""
    with tempfile.TemporaryDirectory() as name:
        home, commands = Path(name), Path(name) / "bin"
        commands.mkdir()
        for command in ("awk", "basename", "cat", "date", "dirname", "env"):
            (commands / command).symlink_to(shutil.which(command))
        stand_ins = dict.fromkeys(("python", "python3", "ray", "uv"), LAUNCHER)
        for command, text in (stand_ins | dict.fromkeys(("hf", "mkdir", "tee", "ulimit"), "#!/bin/sh\n")).items():
            (commands / command).write_text(text)
            (commands / command).chmod(0o755)
        (home / "recipe.sh").write_text("enable -n kill ulimit\n" + script.read_text())
        done = subprocess.run(
            [shutil.which("unshare"), "--map-root-user", "--net", shutil.which("bash"), "recipe.sh"],
            cwd=home,
            env={"PATH": str(commands), "HOME": name} | variables,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=60,
        )
        if not (home / "arguments").exists():
            raise InputError(f"the script stopped before it called verl: {done.stderr.strip().splitlines()[-1:]}")
        words = (home / "arguments").read_text().replace(name, "/home/user").split("\0")[:-1]
    return words[words.index("-m") + 2 :]


def is_rl_without_gym(recipe):
    try:
        settings = read_recipe(recipe, []).given
    except InputError:
        return False
    is_rl = any(key.startswith(("grpo.", "ppo.", "distillation.")) for key in settings)
    is_rl = is_rl and not re.search("off.policy.*distillation|distillation.*off.policy", recipe.name)
    return is_rl and not settings.get("env.should_use_nemo_gym") and "nemo_gym" not in recipe.parts


def outcome(framework, recipe):
    """Returns one of the OUTCOMES, and its reasons."""
    try:
        imported = import_verl(arguments_of(recipe)) if framework == "verl" else import_nemo_rl(recipe)
    except RecipeError as error:
        return "refused", [described(problem) for problem in error.problems]
    except InputError as error:
        return "refused", [str(error)]
    return OUTCOMES[bool(imported.left_out)], [described(problem) for problem in imported.left_out]


def described(problem):
    reason = problem.reason.partition("; ")[0]
    return f"{problem.keys[0]}: {reason}" if reason.startswith("a value other") else reason


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("framework", choices=["verl", "nemo-rl"])
    parser.add_argument("checkout", type=Path)
    parser.add_argument("recipes", nargs="*")
    asked = parser.parse_args()
    recipes = [asked.checkout / name for name in asked.recipes]
    if not recipes and asked.framework == "verl":
        scripts = sorted(asked.checkout.glob("examples/**/*.sh"))
        scripts = [each for each in scripts if "ascend_extras" not in each.parts and "_npu" not in each.name]
        recipes = [each for each in scripts if re.search(r"-m verl\.\S*(main_ppo|fully_async)", each.read_text())]
    elif not recipes:
        recipes = list(filter(is_rl_without_gym, sorted(asked.checkout.glob("examples/**/*.yaml"))))
    if not recipes:
        parser.error(f"{asked.checkout} has no recipes under examples/")

    counts, reasons = Counter(), Counter()
    for recipe in recipes:
        kind, why = outcome(asked.framework, recipe)
        counts[kind] += 1
        reasons.update((kind, reason) for reason in set(why))
        print(f"{kind}: {recipe.relative_to(asked.checkout)}", *dict.fromkeys(why), sep="\n    ")
    print(f"\nOf {len(recipes)} recipes:")
    for kind in OUTCOMES:
        print(f"{counts[kind]:4} {counts[kind] / len(recipes):4.0%}  {kind}")
        for (other, reason), count in reasons.most_common():
            if other == kind:
                print(f"{count:15}  {reason}")


if __name__ == "__main__":
    main()

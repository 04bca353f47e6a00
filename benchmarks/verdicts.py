"""How often `verify` errs on the CPU device: alarms on right kernels, and bugs that it misses.

Each kernel in verdicts/ is right. A comment `// BUG what: old => new` describes one bug, which is
made by editing the last line of code above it.
"""

import argparse
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import tomli
from measuring import print_header, print_row, verdict

KERNELS = Path(__file__).parent / "verdicts"
LEAST_CAUGHT = 0.95


@dataclass(frozen=True)
class Bug:
    recipe: Path
    line: int  # of its comment
    what: str
    source: str

    @property
    def name(self):
        return f"{self.recipe.stem}_{self.line}"


def bugs_of(recipe):
    source = recipe.with_suffix(".cu")
    lines = source.read_text().splitlines(keepends=True)
    code = 0
    for index, line in enumerate(lines):
        if not line.lstrip().startswith("// BUG"):
            code = index
            continue
        what, old, new = re.fullmatch(r"\s*// BUG (.+?): (.+) =>(.*)\n", line).groups()
        if lines[code].count(old) != 1:
            sys.exit(f"{source}:{index + 1}: `{old}` must be on line {code + 1} exactly once")
        edited = [*lines[:code], lines[code].replace(old, new.strip()), *lines[code + 1 :]]
        yield Bug(recipe, index + 1, what, "".join(edited))


def plant(bug, folder):
    """Write the kernel with its bug into a folder of its own, and return its recipe."""
    folder = folder / bug.name
    folder.mkdir()
    for reference in KERNELS.glob("*.py"):
        shutil.copy(reference, folder)
    (folder / bug.recipe.name).with_suffix(".cu").write_text(bug.source)
    return Path(shutil.copy(bug.recipe, folder / f"{bug.name}.toml"))


def kbuild(*arguments):
    command = [sys.executable, "-m", "kbuild", *map(str, arguments), "--json"]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode and arguments[0] == "compile":  # A bug that does not compile is no catch.
        sys.exit(done.stderr)
    return json.loads(done.stdout)


def verify(recipes, seed):
    """Return each recipe's first result that is not a pass, for those that have one."""
    results = kbuild("verify", *recipes, "--device", "cpu", "--seed", seed)["results"]
    assert {result["recipe"] for result in results} == {recipe.stem for recipe in recipes}
    return {result["recipe"]: result for result in reversed(results) if result["status"] != "pass"}


def find_alarms(recipes, seeds, pool):
    alarms = {}
    for seed, found in zip(seeds, pool.map(lambda seed: verify(recipes, seed), seeds), strict=True):
        for name, result in found.items():
            print(f"alarm: {name} at seed {seed}: {result['message']}\n", flush=True)
            alarms.setdefault(name, []).append(seed)
    return alarms


def find_missed(bugs, seed, pool):
    with tempfile.TemporaryDirectory() as folder:
        recipes = [plant(bug, Path(folder)) for bug in bugs]
        kbuild("compile", *recipes)
        batches = [recipes[start : start + 8] for start in range(0, len(recipes), 8)]
        found = {}
        for results in pool.map(lambda batch: verify(batch, seed), batches):
            found.update(results)
    # Only a case that ran and failed has a command that replays it.
    missed = [bug for bug in bugs if not found.get(bug.name, {}).get("replay")]
    for bug in missed:
        print(f"missed: {bug.recipe.stem}.cu:{bug.line}: {bug.what}", flush=True)
    return missed


def kind_of(recipe):
    return tomli.loads(recipe.read_text())["description"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="the kernels to try; by default, all")
    parser.add_argument("--seeds", type=int, default=20, help="how many, for the right kernels")
    parser.add_argument("--first-seed", type=int, default=0, help="also the seed for the bugs")
    parser.add_argument("--no-bugs", action="store_true")
    options = parser.parse_args()
    recipes = [KERNELS / f"{name}.toml" for name in options.names] or sorted(KERNELS.glob("*.toml"))
    bugs = [] if options.no_bugs else [bug for recipe in recipes for bug in bugs_of(recipe)]
    seeds = range(options.first_seed, options.first_seed + options.seeds)

    kbuild("compile", *recipes)
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        alarms = find_alarms(recipes, seeds, pool)
        missed = find_missed(bugs, options.first_seed, pool) if bugs else []

    columns = [
        recipes,
        [recipe for recipe in recipes if recipe.stem in alarms],
        [bug.recipe for bug in bugs],
        [bug.recipe for bug in missed],
    ]
    counts = [Counter(map(kind_of, column)) for column in columns]
    print_header(["Kind", "kernels", "with an alarm", "bugs", "missed"])
    for kind in sorted(counts[0]):
        print_row([kind, *(count[kind] for count in counts)])
    print_row(["all", *map(len, columns)])
    is_met = not alarms and len(missed) <= (1 - LEAST_CAUGHT) * len(bugs)
    print(f"\nno alarm at {len(seeds)} seeds, and {LEAST_CAUGHT:.0%} caught: {verdict(is_met)}")
    return 0 if is_met else 1


if __name__ == "__main__":
    sys.exit(main())

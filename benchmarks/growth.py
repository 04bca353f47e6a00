"""Measure how `kbuild compile` grows with the number of recipes, and of entries in the cache.

Needs no GPU. Exits 1 if ten times the recipes cost over ten times the time or the memory, or if a
hit among 10,000 entries is over 5% slower than among 100.
"""

import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

SOURCE = """__global__ void k(float* x, int n) {
  const int i = blockIdx.x * {{ BLOCK }} + threadIdx.x;
  if (i < n) x[i] += NUMBER;
}
"""
RECIPE = """source = "kNUMBER.cu.j2"
args = ["x: inout f32[n]", "n: i32"]
params = { BLOCK = [256, 128] }
launch = { grid = "cdiv(n, BLOCK)", block = "BLOCK" }
reference = { x = "x + NUMBER" }
cases = [{ n = [1, 300] }]
"""
# This runs kbuild, and at its exit prints the process's peak memory in KiB.
MEASURED_KBUILD = """
import atexit, sys

def print_peak():
    print(open("/proc/self/status").read().partition("VmHWM:")[2].split()[0], file=sys.stderr)

atexit.register(print_peak)
from kbuild.cli import main
main()
"""


class Cost(NamedTuple):
    seconds: float
    peak_mib: float  # of kbuild's own process, without the compilers that it starts


def make_project(folder, count):
    folder.mkdir()
    (folder / "kbuild.toml").write_text('arch = "sm_90"\n')
    for number in map(str, range(count)):
        (folder / f"k{number}.cu.j2").write_text(SOURCE.replace("NUMBER", number))
        (folder / f"k{number}.toml").write_text(RECIPE.replace("NUMBER", number))
    return folder


def compile_in(folder, status):
    """Return the Cost of compiling a project. Every artifact must end with this status."""
    command = [sys.executable, "-c", MEASURED_KBUILD, "compile", "--json", "--cache-dir", "cache"]
    environment = {k: v for k, v in os.environ.items() if k != "PYTHONDONTWRITEBYTECODE"}
    started = time.perf_counter()
    done = subprocess.run(command, cwd=folder, env=environment, check=True, capture_output=True)
    seconds = time.perf_counter() - started
    assert {result["status"] for result in json.loads(done.stdout)["results"]} == {status}
    return Cost(seconds, int(done.stderr) / 1024)


def grows_linearly_with_recipes(top):
    print("| Recipes | cold, s | MiB | cached, s | MiB |\n|--:|--:|--:|--:|--:|")
    figures = {}
    for count in (100, 300, 1000):
        folder = make_project(top / f"recipes-{count}", count)
        cold = compile_in(folder, "built")
        cached = statistics.median_low(compile_in(folder, "cached") for _ in range(5))
        figures[count] = [*cold, *cached]
        print(
            f"| {count:,} | {cold.seconds:.1f} | {cold.peak_mib:.0f}"
            f" | {cached.seconds:.2f} | {cached.peak_mib:.0f} |",
            flush=True,
        )
    pairs = zip(figures[100], figures[1000], strict=True)
    return all(large <= 10 * small for small, large in pairs)


def is_unaffected_by_other_entries(top):
    """Time one hit among many entries, which are copies under other keys of the same recipe."""
    folders = {count: make_project(top / f"entries-{count}", 1) for count in (100, 10_000)}
    for count, folder in folders.items():
        compile_in(folder, "built")
        (entry,) = (folder / "cache/v1/artifacts/k0").iterdir()
        for number in range(count - 1):
            shutil.copytree(entry, entry.with_name(f"{number:064x}"))
    seconds = {count: [] for count in folders}
    for _ in range(31):
        for count, folder in folders.items():
            seconds[count].append(compile_in(folder, "cached").seconds)
    few = statistics.median(seconds[100])
    many = statistics.median(seconds[10_000])
    print(f"\nA hit takes {few:.3f} s among 100 entries, and {many:.3f} s among 10,000.")
    return many <= 1.05 * few


def main():
    with tempfile.TemporaryDirectory() as temporary:
        top = Path(temporary)
        verdicts = [grows_linearly_with_recipes(top), is_unaffected_by_other_entries(top)]
    return not all(verdicts)


if __name__ == "__main__":
    sys.exit(main())

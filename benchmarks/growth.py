"""How `kbuild compile` grows with the number of recipes, and with the entries that are cached.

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


def make_project(folder, count):
    folder.mkdir()
    (folder / "kbuild.toml").write_text('arch = "sm_90"\n')
    for number in map(str, range(count)):
        (folder / f"k{number}.cu.j2").write_text(SOURCE.replace("NUMBER", number))
        (folder / f"k{number}.toml").write_text(RECIPE.replace("NUMBER", number))
    return folder


def compile_in(folder, status):
    """Seconds, and the peak MiB of kbuild's own process, without its compilers'."""
    peak = "open('/proc/self/status').read().partition('VmHWM:')[2].split()[0]"
    program = f"import atexit, sys; atexit.register(lambda: print({peak}, file=sys.stderr))"
    program += "; from kbuild.cli import main; main()"
    command = [sys.executable, "-c", program, "compile", "--json", "--cache-dir", "cache"]
    environment = {k: v for k, v in os.environ.items() if k != "PYTHONDONTWRITEBYTECODE"}
    started = time.perf_counter()
    done = subprocess.run(command, cwd=folder, env=environment, check=True, capture_output=True)
    seconds = time.perf_counter() - started
    assert {result["status"] for result in json.loads(done.stdout)["results"]} == {status}
    return seconds, int(done.stderr) / 1024


def recipes(top):
    print("| Recipes | cold, s | MiB | cached, s | MiB |\n|--:|--:|--:|--:|--:|")
    rows = []
    for count in (100, 300, 1000):
        folder = make_project(top / f"recipes-{count}", count)
        cold = compile_in(folder, "built")
        rows.append((*cold, *sorted(compile_in(folder, "cached") for _ in range(5))[2]))
        print("| {:,} | {:.1f} | {:.0f} | {:.2f} | {:.0f} |".format(count, *rows[-1]), flush=True)
    return any(large > 10 * small for small, large in zip(rows[0], rows[-1], strict=True))


def entries(top):
    """The other entries are copies under other keys, in the very recipe's folder."""
    folders = {count: make_project(top / f"entries-{count}", 1) for count in (100, 10_000)}
    for count, folder in folders.items():
        compile_in(folder, "built")
        (entry,) = (folder / "cache/v1/artifacts/k0").iterdir()
        for number in range(count - 1):
            shutil.copytree(entry, entry.with_name(f"{number:064x}"))
    turns = [[compile_in(f, "cached")[0] for f in folders.values()] for _ in range(31)]
    few, many = map(statistics.median, zip(*turns, strict=True))
    print(f"\nA hit takes {few:.3f} s among 100 entries, and {many:.3f} s among 10,000.")
    return many > 1.05 * few


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        sys.exit(recipes(Path(name)) | entries(Path(name)))

"""Time a cached `kbuild compile` of the whole project against one nvcc call on an empty kernel.

Needs no GPU. Exits 1 if kbuild is the slower of the two. It uses your own cache, so the first run
takes minutes unless you have compiled the project before.
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from kbuild.build.toolchain.locate import find_program

ROOT = Path(__file__).parent.parent
RUNS = 15


def timed(command, environment):
    """Return the seconds that a command takes, and its seconds of CPU time."""
    before, start = os.times(), time.perf_counter()
    subprocess.run(command, cwd=ROOT, env=environment, check=True, capture_output=True)
    elapsed, after = time.perf_counter() - start, os.times()
    user = after.children_user - before.children_user
    return elapsed, user + after.children_system - before.children_system


def main():
    with tempfile.TemporaryDirectory() as folder:
        source = Path(folder, "empty.cu")
        source.write_text("__global__ void empty() {}\n")
        commands = {
            "kbuild compile": [sys.executable, "-m", "kbuild", "compile"],
            "nvcc -cubin": [
                find_program("nvcc"),
                "-cubin",
                "-arch=sm_90",
                source,
                "-o",
                f"{source}bin",
            ],
        }
        # An installed package has its bytecode, so let a checkout keep it too.
        environment = {k: v for k, v in os.environ.items() if k != "PYTHONDONTWRITEBYTECODE"}
        seconds = {name: [] for name in commands}
        for _ in range(1 + RUNS):
            for name, command in commands.items():
                seconds[name].append(timed(command, environment))
    medians = {}
    for name, (_, *rest) in seconds.items():  # The first run fills the cache.
        medians[name], cpu = map(statistics.median, zip(*rest, strict=True))
        print(f"{name}: {medians[name]:.2f} s, with {cpu:.2f} s of CPU time, as medians of {RUNS}")
    ratio = medians["kbuild compile"] / medians["nvcc -cubin"]
    print(f"ratio {ratio:.2f}, target 1.00 or less")
    return ratio > 1


if __name__ == "__main__":
    sys.exit(main())

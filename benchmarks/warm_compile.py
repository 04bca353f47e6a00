"""A cached `kbuild compile` of the whole project, against one nvcc call on an empty kernel.

Needs no GPU. Exits 1 if kbuild is the slower of the two.
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from kbuild.build.toolchain.locate import find_program

RUNS = 31


def main():
    with tempfile.TemporaryDirectory() as folder:
        source = Path(folder, "empty.cu")
        source.write_text("__global__ void empty() {}\n")
        commands = {
            "kbuild compile": [sys.executable, "-m", "kbuild", "compile", "--cache-dir", folder],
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
                start = time.perf_counter()
                root = Path(__file__).parent.parent
                subprocess.run(command, cwd=root, env=environment, check=True, capture_output=True)
                seconds[name].append(time.perf_counter() - start)
    medians = [statistics.median(series[1:]) for series in seconds.values()]
    for (name, series), median in zip(seconds.items(), medians, strict=True):
        print(
            f"{name}: {median:.3f} s, the median of {RUNS} runs after a first of {series[0]:.1f} s"
        )
    print(f"ratio {medians[0] / medians[1]:.2f}, target 1.00 or less")
    return medians[0] > medians[1]


if __name__ == "__main__":
    sys.exit(main())

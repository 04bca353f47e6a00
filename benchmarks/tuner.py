"""Time `kbuild tune` against Kernel Tuner, on 96 configurations of a vector scale.

Each runs as a whole process with cold caches, and verifies every configuration. Then all 96 are
timed in turns, to see how good each winner is. Needs a GPU, pycuda, CuPy and kernel_tuner.
Exits 1 if a target is missed.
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

from measuring import print_header, print_row, time_all

RUNS = 3
MIN_SPEEDUP = 4
MAX_WINNER_RATIO = 1.02  # kbuild's winner, over the best configuration
COMMANDS = {
    "kbuild": ["-m", "kbuild", "tune", "scale.toml", "--json"],
    "Kernel Tuner, CuPy": ["peer.py", "cupy"],
    "Kernel Tuner, cuda-python": ["peer.py", "nvcuda"],
}


class Run(NamedTuple):
    process_s: float
    search_s: float  # without the process's start-up
    winner: dict


def run_cold(words, folder):
    shutil.copytree(Path(__file__).parent / "scale", folder)
    caches = {
        name: f"{folder}/{name}"
        for name in ("KBUILD_CACHE_DIR", "CUPY_CACHE_DIR", "CUDA_CACHE_PATH")
    }
    started = time.perf_counter()
    done = subprocess.run(
        [sys.executable, *words],
        cwd=folder,
        env=os.environ | caches,
        stdout=subprocess.PIPE,
        check=True,
    )
    seconds = time.perf_counter() - started
    printed = json.loads(done.stdout)
    result = printed["results"][0] if "results" in printed else printed
    assert result["measured"] == 96
    return Run(seconds, result["seconds"], result["winner"])


def main(repeats):
    runs = {name: [] for name in COMMANDS}
    with tempfile.TemporaryDirectory() as top:
        for repeat in range(repeats):
            for index, (name, words) in enumerate(COMMANDS.items()):
                run = run_cold(words, f"{top}/{repeat}-{index}")
                runs[name].append(run)
                print(f"{name}: {run.process_s:.2f} s", file=sys.stderr, flush=True)
        # kbuild's first run has already compiled all 96.
        os.environ["KBUILD_CACHE_DIR"] = f"{top}/0-0/KBUILD_CACHE_DIR"
        card, times = time_all(f"{top}/0-0/scale.toml", [])
    best_us = min(us for _, us in times)
    cores = len(os.sched_getaffinity(0))
    print(f"{card}, {cores} cores; the best of the 96 takes {best_us:.2f} us\n")
    print_header(["Tuner", "seconds", "after start-up", "worst winner, over the best"])
    process_s = {}
    worst_ratio = {}
    for name, own_runs in runs.items():
        process_s[name] = statistics.median(run.process_s for run in own_runs)
        search_s = statistics.median(run.search_s for run in own_runs)
        winners = [run.winner for run in own_runs]
        worst_ratio[name] = max(us for choices, us in times if choices in winners) / best_us
        print_row([name, f"{process_s[name]:.2f}", f"{search_s:.2f}", f"{worst_ratio[name]:.3f}"])
    kbuild_s = process_s.pop("kbuild")
    speedup = min(process_s.values()) / kbuild_s
    print(
        f"\nspeed-up {speedup:.2f}, target {MIN_SPEEDUP}; "
        f"winner {worst_ratio['kbuild']:.3f}, target {MAX_WINNER_RATIO}"
    )
    return speedup < MIN_SPEEDUP or worst_ratio["kbuild"] > MAX_WINNER_RATIO


if __name__ == "__main__":
    sys.exit(main(int(sys.argv[1]) if sys.argv[1:] else RUNS))

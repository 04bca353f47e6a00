"""`kbuild tune` against Kernel Tuner, on 96 configurations of a vector scale.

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

from measuring import time_all

RUNS, LEAST_SPEEDUP, WITHIN = 3, 4, 1.02
COMMANDS = {
    "kbuild": ["-m", "kbuild", "tune", "scale.toml", "--json"],
    "Kernel Tuner, CuPy": ["peer.py", "cupy"],
    "Kernel Tuner, cuda-python": ["peer.py", "nvcuda"],
}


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
    seconds, found = time.perf_counter() - started, json.loads(done.stdout)
    found = found["results"][0] if "results" in found else found
    assert found["measured"] == 96
    return seconds, found


def main(runs):
    with tempfile.TemporaryDirectory() as top:
        found = {name: [] for name in COMMANDS}
        for turn in range(runs):
            for index, (name, words) in enumerate(COMMANDS.items()):
                found[name].append(run_cold(words, f"{top}/{turn}-{index}"))
                print(f"{name}: {found[name][-1][0]:.2f} s", file=sys.stderr, flush=True)
        os.environ["KBUILD_CACHE_DIR"] = f"{top}/0-0/KBUILD_CACHE_DIR"
        card, times = time_all(f"{top}/0-0/scale.toml", [])
    best, cores = min(us for _, us in times), len(os.sched_getaffinity(0))
    print(f"{card}, {cores} cores; the best of the 96 takes {best:.2f} us\n")
    print("| Tuner | seconds | after start-up | worst winner, over the best |\n|---|--:|--:|--:|")
    medians, worst = {}, {}
    for name, results in found.items():
        medians[name] = statistics.median(seconds for seconds, _ in results)
        inner = statistics.median(each.get("inner") or each["seconds"] for _, each in results)
        winners = [
            us for choices, us in times if any(choices == each["winner"] for _, each in results)
        ]
        worst[name] = max(winners) / best
        print(f"| {name} | {medians[name]:.2f} | {inner:.2f} | {worst[name]:.3f} |")
    own = medians.pop("kbuild")
    speedup = min(medians.values()) / own
    print(
        f"\nspeed-up {speedup:.2f}, target {LEAST_SPEEDUP}; "
        f"winner {worst['kbuild']:.3f}, target {WITHIN}"
    )
    return speedup < LEAST_SPEEDUP or worst["kbuild"] > WITHIN


if __name__ == "__main__":
    sys.exit(main(int(sys.argv[1]) if sys.argv[1:] else RUNS))

"""Count how often the gate raises a false alarm, and how often it catches a slowdown of 5%.

Five shipped kernels are compared with themselves, and two kernels with a version that does 5% less
work, ten times in each mode. Every comparison run is a new `kbuild bench` process. Needs a GPU,
pycuda and git. Exits 1 if a target is missed.
"""

import json
import re
import shutil
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path

from kbuild.base import shipped

RUNS = 10
UNCHANGED = {
    "row_max": 'T = "f32", rows = 16, cols = "2**18"',
    "col_sum": 'T = "f16", rows = 2048, cols = 1024',
    "softmax": 'T = "bf16", rows = 512, cols = 4096',
    "sgemm": "m = 512, n = 512, k = 512",
    "gemm_bf16": 'EPILOGUE = "none", m = 512, n = 512, k = 1024',
}
SOURCE = """
__global__ void arithmetic(const float* x, float* y, float one) {
  const int i = blockIdx.x * blockDim.x + threadIdx.x;
  float value = x[i];
#pragma unroll 20
  for (int round = 0; round < 40 * WORK; ++round) value *= one;
  y[i] = value;
}

// Blocks past the end write to `spare`, which adds to the traffic.
__global__ void memory(const float4* x, float4* y, float4* spare, int n) {
  const int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < n) y[i] = x[i]; else spare[i - n] = x[i - n];
}
"""
COMMON = """source = "work.cu"
compiler = "nvrtc"
params = { WORK = [100] }
reference = { y = "x" }
"""
SLOWED = {
    "arithmetic": """args = ["x: f32[n]", "y: out f32[n]", "one: f32"]
launch = { call = "arithmetic", grid = "n // 256", block = 256 }
bench = [{ n = "2**20", one = 1 }]
""",
    "memory": """args = ["x: f32[n]", "y: out f32[n]"]
scratch = ["spare: f32[n]"]
bench = [{ n = "100 * 2**16" }]
[launch]
call = "memory(x, y, spare, n // 4)"
grid = "n // 1024 * WORK // 100"
block = 256
""",
}


def write_project(folder):
    shutil.copy(shipped.RECIPES / "gemm_bf16.py", folder)
    (folder / "kbuild.toml").touch()
    (folder / "work.cu").write_text(SOURCE)
    for name, case in UNCHANGED.items():
        text = (shipped.RECIPES / f"{name}.toml").read_text()
        text = re.sub(r"^bench = \[.*?\]$", f"bench = [{{ {case} }}]", text, flags=re.M | re.S)
        (folder / f"{name}.toml").write_text(text)
    for name, text in SLOWED.items():
        (folder / f"{name}.toml").write_text(COMMON + text)
    git = ["git", "-C", folder, "-c", "user.name=kbuild", "-c", "user.email=kbuild@localhost"]
    for words in (["init", "-q"], ["add", "."], ["commit", "-qm", "before"]):
        subprocess.run([*git, *words], check=True)


def bench(folder, *options):
    command = [sys.executable, "-m", "kbuild", "bench", "--no-peers", "--json", *options]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    document = json.loads(done.stdout)
    assert all(result["status"] == "measured" for result in document["results"]), done.stderr
    return document


def check_mode(folder, mode, runs):
    """Print the verdicts of one way of comparing, and return whether its targets are met."""
    results = []
    for _ in range(runs):
        results += bench(folder, *mode)["results"]
    false_alarms = 0
    caught = 0
    for name in (*UNCHANGED, *SLOWED):
        comparisons = [result["comparison"] for result in results if result["recipe"] == name]
        verdicts = Counter(each["verdict"] for each in comparisons)
        ratios = [each["ratio"] for each in comparisons]
        print(f"  {name}: {dict(verdicts)}, ratios {min(ratios):.4f} to {max(ratios):.4f}")
        if name in SLOWED:
            caught += verdicts["slower"]
        else:
            false_alarms += runs - verdicts["same"]
    unchanged = runs * len(UNCHANGED)
    slowed = runs * len(SLOWED)
    print(f"{mode[0]}: {false_alarms} false alarms in {unchanged}; caught {caught} of {slowed}")
    return false_alarms == 0 and caught >= 0.95 * slowed


def main(runs):
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        write_project(folder)
        print(bench(folder, "--save", "before.json")["machine"])
        for name, text in SLOWED.items():
            (folder / f"{name}.toml").write_text(COMMON.replace("100", "105") + text)
        modes = (["--against-ref", "HEAD"], ["--against", "before.json"])
        verdicts = [check_mode(folder, mode, runs) for mode in modes]
    return not all(verdicts)


if __name__ == "__main__":
    sys.exit(main(int(sys.argv[1]) if sys.argv[1:] else RUNS))

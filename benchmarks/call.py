"""The host's time for one call on torch tensors, against a Triton launch of the same work.

Needs a GPU, torch and Triton. Exits 1 if a call costs more than half of Triton's launch.
"""

import importlib
import json
import statistics
import subprocess
import sys
import tempfile
import time

import torch
import triton
import triton.language as tl

import kbuild

CALLS, ROUNDS, MOST = 400, 41, 0.5  # so few calls that the driver's queue never fills


@triton.jit
def saxpy(a, x, y, n, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(y + i, a * tl.load(x + i, i < n) + tl.load(y + i, i < n), i < n)


def packed(folder):
    words = ["pack", "saxpy", "--set", "T=f32", "--allow-unverified", "--out", folder, "--json"]
    done = subprocess.run([sys.executable, "-m", "kbuild", *words], capture_output=True, check=True)
    sys.path.append(json.loads(done.stdout)["wheel"])
    return importlib.import_module("saxpy").saxpy


def host_us(call):
    torch.cuda.synchronize()
    started = time.perf_counter()
    for _ in range(CALLS):
        call()
    return (time.perf_counter() - started) / CALLS * 1e6


def main(folder):
    x, y, rows = (torch.randn(shape, device="cuda") for shape in (1024, 1024, (1, 2**17)))
    loaded, wheel, row_sum = kbuild.load("saxpy", T="f32"), packed(folder), kbuild.load("row_sum")
    op, total, short = loaded.torch_op(), torch.empty(1, device="cuda"), x[None]
    loaded(0.5, x, y)
    ((_, launchers),) = loaded._plans.values()
    (enqueue,) = (launcher.enqueue for launcher in launchers.values())
    calls = {
        "Triton, saxpy": lambda: saxpy[(1,)](0.5, x, y, 1024, BLOCK=1024),
        "kbuild.load, saxpy": lambda: loaded(0.5, x, y),
        "a wheel, saxpy": lambda: wheel(0.5, x, y),
        "the driver's launch alone": lambda: enqueue(0),
        "torch's own add_": lambda: y.add_(x, alpha=0.5),
        "kbuild.load, saxpy, with a keyword": lambda: loaded(0.5, x, y=y),
        "a custom op, outside torch.compile": lambda: op(0.5, x, y),
        "row_sum, allocating its output": lambda: row_sum(short),
        "row_sum, with two launches and scratch": lambda: row_sum(rows, total),
    }
    samples = [{name: host_us(call) for name, call in calls.items()} for _ in range(1 + ROUNDS)]
    medians = {name: statistics.median(each[name] for each in samples[1:]) for name in calls}
    peer, *own = medians.values()
    print(
        f"{torch.cuda.get_device_name()}, torch {torch.__version__}, Triton {triton.__version__}\n"
    )
    print("| Call | µs | of Triton's |\n|---|--:|--:|")
    for name, us in medians.items():
        print(f"| {name} | {us:.2f} | {us / peer:.2f} |")
    return max(own[:2]) > MOST * peer


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        sys.exit(main(name))

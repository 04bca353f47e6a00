"""Tune scale.cu with Kernel Tuner, on the back end that the argument names.

Print the winner as JSON, with the keys that `kbuild tune --json` uses.
"""

import json
import sys
import time
from pathlib import Path

import numpy as np
import tomli
from kernel_tuner import tune_kernel

HERE = Path(__file__).parent
N = 2**22
A = np.float32(1.5)

x = np.random.default_rng(0).standard_normal(N, np.float32)
started = time.perf_counter()
results, _ = tune_kernel(
    "scale",
    (HERE / "scale.cu").read_text(),
    N,
    [np.zeros_like(x), x, A, np.int32(N)],
    tomli.loads((HERE / "scale.toml").read_text())["params"],
    grid_div_x=["block_size_x", "items"],
    answer=[A * x, None, None, None],
    lang=sys.argv[1],
    quiet=True,
)
best = min(results, key=lambda result: result["time"])
winner = {name: best[name] for name in ("block_size_x", "items")}
seconds = time.perf_counter() - started
print(json.dumps({"winner": winner, "measured": len(results), "seconds": seconds}))

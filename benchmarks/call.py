"""The host's time for one call on torch tensors, against a warm Triton launch of saxpy.

Needs a GPU, torch and Triton. Exits 1 if a repeated call costs more than half of Triton's launch,
or the first call at a new shape more than four times as much.
"""

import importlib
import itertools
import json
import statistics
import subprocess
import sys
import tempfile
import time
from functools import partial

import torch
import triton
import triton.language as tl

import kbuild

CALLS = 400  # in one timing: so few that the driver's queue never fills
NEW_SHAPES = 100  # in one timing
ROUNDS = 41
MOST_TOKENS = (1 + ROUNDS) * NEW_SHAPES
MOST_FOR_REPEATED = 0.5
MOST_FOR_NEW_SHAPE = 4.0
RECIPES = ("saxpy", "rmsnorm", "softmax", "row_max", "row_sum", "gemm_bf16")


@triton.jit
def saxpy(a, x, y, n, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(y + i, a * tl.load(x + i, i < n) + tl.load(y + i, i < n), i < n)


def packed(folder):
    words = ["pack", *RECIPES, "--set", "T=f32", "--set", "EPILOGUE=none", "--allow-unverified"]
    words += ["--name", "timed", "--version", "1", "--out", folder, "--json"]
    done = subprocess.run([sys.executable, "-m", "kbuild", *words], capture_output=True, check=True)
    sys.path.append(json.loads(done.stdout)["wheel"])
    return importlib.import_module("timed")


def host_us(calls):
    """Return the host's mean time for these calls. They do not wait for the GPU."""
    torch.cuda.synchronize()
    started = time.perf_counter()
    for call in calls:
        call()
    return (time.perf_counter() - started) / len(calls) * 1e6


def repeated_calls(wheel):
    x, y = torch.randn(1024, device="cuda"), torch.randn(1024, device="cuda")
    short_row, long_row = x[None], torch.randn(1, 2**17, device="cuda")
    total = torch.empty(1, device="cuda")
    loaded, row_sum = kbuild.load("saxpy", T="f32"), kbuild.load("row_sum")
    gemm, a = kbuild.load("gemm_bf16"), torch.randn(1024, 1024, device="cuda").bfloat16()
    no_bias = a[0, :0]
    op = loaded.torch_op()
    return {
        "Triton, saxpy": lambda: saxpy[(1,)](0.5, x, y, 1024, BLOCK=1024),
        "kbuild.load, saxpy": lambda: loaded(0.5, x, y),
        "a wheel, saxpy": lambda: wheel.saxpy(0.5, x, y),
        "torch's own add_": lambda: y.add_(x, alpha=0.5),
        "kbuild.load, saxpy, with a keyword": lambda: loaded(0.5, x, y=y),
        "a custom op, outside torch.compile": lambda: op(0.5, x, y),
        "row_sum, allocating its output": lambda: row_sum(short_row),
        "row_sum, with two launches and scratch": lambda: row_sum(long_row, total),
        "gemm_bf16, with tensor maps, allocating its output": lambda: gemm(a, a, no_bias),
    }


def arguments_by_tokens():
    """Return, for each recipe, what gives its inputs for a number of tokens."""
    x, y = (
        torch.randn(MOST_TOKENS, 1024, device="cuda"),
        torch.randn(MOST_TOKENS, 1024, device="cuda"),
    )
    weight = torch.randn(1024, device="cuda")
    a, b = x.bfloat16(), y[:1024].bfloat16()
    return {
        "saxpy": lambda tokens: (0.5, x[:tokens].flatten(), y[:tokens].flatten()),
        "rmsnorm": lambda tokens: (x[:tokens], weight, 1e-5),
        "softmax": lambda tokens: (x[:tokens],),
        "row_max": lambda tokens: (x[:tokens],),
        "gemm_bf16": lambda tokens: (a[:tokens], b, b[0, :0]),
    }


def new_shape_timer(function, arguments):
    """Return what times calls at token counts that `function` has never been given."""
    # The arguments are all made ahead, so the garbage collector has only the calls' work to do.
    calls = [partial(function, *arguments(tokens)) for tokens in range(1, MOST_TOKENS + 1)]
    unused = iter(calls)
    return lambda: host_us(list(itertools.islice(unused, NEW_SHAPES)))


def main(folder):
    wheel = packed(folder)
    timers = {
        name: partial(host_us, [call] * CALLS) for name, call in repeated_calls(wheel).items()
    }
    new_shapes = {}
    for name, arguments in arguments_by_tokens().items():
        new_shapes[f"a new shape, kbuild.load, {name}"] = new_shape_timer(
            kbuild.load(name), arguments
        )
        new_shapes[f"a new shape, a wheel, {name}"] = new_shape_timer(
            getattr(wheel, name), arguments
        )
    timers |= new_shapes
    rounds = [{name: timer() for name, timer in timers.items()} for _ in range(1 + ROUNDS)]
    medians = {name: statistics.median(each[name] for each in rounds[1:]) for name in timers}
    ratios = {name: us / medians["Triton, saxpy"] for name, us in medians.items()}

    versions = f"torch {torch.__version__}, Triton {triton.__version__}"
    print(f"{torch.cuda.get_device_name()}, {versions}\n")
    print("| Call | µs | of Triton's |\n|---|--:|--:|")
    for name, us in medians.items():
        print(f"| {name} | {us:.2f} | {ratios[name]:.2f} |")
    repeated = max(ratios["kbuild.load, saxpy"], ratios["a wheel, saxpy"])
    new_shape = max(ratios[name] for name in new_shapes)
    return repeated > MOST_FOR_REPEATED or new_shape > MOST_FOR_NEW_SHAPE


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        sys.exit(main(name))

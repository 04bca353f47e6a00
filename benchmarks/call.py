"""The host's time for one call on torch tensors, against a warm Triton launch of saxpy.

Needs a GPU, torch and Triton. Exits 1 if a call costs more than its limit below.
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
# These are multiples of Triton's launch.
MOST_FOR_PLAIN = 0.5
MOST_FOR_VIEW_OR_KEYWORDS = 0.7
MOST_FOR_NEW_SHAPE = 4.0
TRITON = "Triton, saxpy"
TRITON_WITH_GRADIENT = "Triton, rmsnorm, in an autograd.Function"  # the limit for a recorded call
RECIPES = ("saxpy", "rmsnorm", "softmax", "row_max", "row_sum", "gemm_bf16")


@triton.jit
def saxpy(a, x, y, n, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(y + i, a * tl.load(x + i, i < n) + tl.load(y + i, i < n), i < n)


@triton.jit
def rmsnorm(x, weight, eps, y, cols, BLOCK: tl.constexpr):
    i = tl.arange(0, BLOCK)
    row = tl.program_id(0) * cols
    values = tl.load(x + row + i, i < cols, 0)
    scale = tl.rsqrt(tl.sum(values * values) / cols + eps)
    tl.store(y + row + i, values * scale * tl.load(weight + i, i < cols), i < cols)


class TritonRmsNorm(torch.autograd.Function):
    """Only its forward is timed, so it has no backward."""

    @staticmethod
    def forward(ctx, x, weight, eps):
        y = torch.empty_like(x)
        rmsnorm[(x.shape[0],)](x, weight, eps, y, x.shape[1], BLOCK=1024)
        ctx.save_for_backward(x, weight)
        ctx.eps = eps
        return y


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


def limited_calls(way, saxpy, rmsnorm):
    """Return the calls that have a limit, each with that limit."""
    x, y = torch.randn(1024, device="cuda"), torch.randn(1024, device="cuda")
    view, out = torch.randn(2, 4, 3072, device="cuda")[..., :1024], x.new_empty(2, 4, 1024)
    rows, weight = torch.randn(8, 1024, device="cuda", requires_grad=True), x.clone()
    weight.requires_grad_()
    calls = {
        "saxpy": (lambda: saxpy(0.5, x, y), MOST_FOR_PLAIN),
        "saxpy, with keywords": (lambda: saxpy(a=0.5, x=x, y=y), MOST_FOR_VIEW_OR_KEYWORDS),
        "rmsnorm, on a 3-D view": (lambda: rmsnorm(view, x, 1e-5, out), MOST_FOR_VIEW_OR_KEYWORDS),
        "rmsnorm, on a 3-D view, allocating": (lambda: rmsnorm(view, x), None),
        "rmsnorm, recording a gradient": (lambda: rmsnorm(rows, weight), TRITON_WITH_GRADIENT),
    }
    return {f"{way}, {name}": each for name, each in calls.items()}


def other_calls():
    x, y = torch.randn(1024, device="cuda"), torch.randn(1024, device="cuda")
    short_row, long_row = x[None], torch.randn(1, 2**17, device="cuda")
    total = torch.empty(1, device="cuda")
    rows = torch.randn(8, 1024, device="cuda", requires_grad=True)
    weight = x.clone().requires_grad_()
    row_sum, op = kbuild.load("row_sum"), kbuild.load("saxpy").torch_op()
    gemm, a = kbuild.load("gemm_bf16"), torch.randn(1024, 1024, device="cuda").bfloat16()
    return {
        TRITON: lambda: saxpy[(1,)](0.5, x, y, 1024, BLOCK=1024),
        TRITON_WITH_GRADIENT: lambda: TritonRmsNorm.apply(rows, weight, 1e-6),
        "torch's own add_": lambda: y.add_(x, alpha=0.5),
        "a custom op, outside torch.compile": lambda: op(0.5, x, y),
        "row_sum, allocating its output": lambda: row_sum(short_row),
        "row_sum, with two launches and scratch": lambda: row_sum(long_row, total),
        "gemm_bf16, with tensor maps, allocating its output": lambda: gemm(a, a),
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
        "gemm_bf16": lambda tokens: (a[:tokens], b),
    }


def new_shape_timer(function, arguments):
    """Return what times calls at token counts that `function` has never been given."""
    # The arguments are all made ahead, so the garbage collector has only the calls' work to do.
    calls = [partial(function, *arguments(tokens)) for tokens in range(1, MOST_TOKENS + 1)]
    unused = iter(calls)
    return lambda: host_us(list(itertools.islice(unused, NEW_SHAPES)))


def main(folder):
    wheel = packed(folder)
    calls = {name: (call, None) for name, call in other_calls().items()}
    calls |= limited_calls("kbuild.load", kbuild.load("saxpy"), kbuild.load("rmsnorm"))
    calls |= limited_calls("a wheel", wheel.saxpy, wheel.rmsnorm)
    timers = {name: partial(host_us, [call] * CALLS) for name, (call, _) in calls.items()}
    limits = {name: limit for name, (_, limit) in calls.items()}
    for name, arguments in arguments_by_tokens().items():
        for way, function in (
            ("kbuild.load", kbuild.load(name)),
            ("a wheel", getattr(wheel, name)),
        ):
            timers[f"a new shape, {way}, {name}"] = new_shape_timer(function, arguments)
            limits[f"a new shape, {way}, {name}"] = MOST_FOR_NEW_SHAPE
    rounds = [{name: timer() for name, timer in timers.items()} for _ in range(1 + ROUNDS)]
    medians = {name: statistics.median(each[name] for each in rounds[1:]) for name in timers}
    ratios = {name: us / medians[TRITON] for name, us in medians.items()}
    limits = {name: ratios.get(limit, limit) for name, limit in limits.items() if limit}

    versions = f"torch {torch.__version__}, Triton {triton.__version__}"
    print(f"{torch.cuda.get_device_name()}, {versions}\n")
    print("| Call | µs | of Triton's | Limit |\n|---|--:|--:|--:|")
    for name, us in medians.items():
        limit = f"{limits[name]:.2f}" if name in limits else ""
        print(f"| {name} | {us:.2f} | {ratios[name]:.2f} | {limit} |")
    return any(ratios[name] > limit for name, limit in limits.items())


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        sys.exit(main(name))

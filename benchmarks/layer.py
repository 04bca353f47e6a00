"""Time a decoder layer of Llama 3 8B's sizes, made of one wheel's kernels, beside torch.compile.

Needs a Hopper GPU and torch. Exits 1 if the target is missed, or if a result is wrong.

The weights are random. As in a server, a layer takes the last one's output and the residual stream,
and adds its new keys and values to a cache. kbuild's cache has shuffled pages. Torch's has none, so
that it can use cuDNN. Each side is captured in a CUDA graph.
"""

import argparse
import importlib
import statistics
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple

import torch
import torch.nn.functional as F
from graphs import capture, time_in_turns, worst_error
from measuring import print_header, print_row, verdict
from torch.nn.attention import SDPBackend, sdpa_kernel

MIN_MEAN = 1.1  # of torch.compile's time over kbuild's
PACKAGE = "layer_kernels"
RECIPES = [
    "add_rmsnorm",
    "gemm_bf16",
    "rope",
    "cache_append",
    "attention",
    "attention_decode",
    "gemm_swiglu",
]
PAGE_SIZE = 16
EPS = 1e-5


class Sizes(NamedTuple):
    hidden: int = 4096
    heads: int = 32
    kv_heads: int = 8
    d: int = 128
    intermediate: int = 14_336


class Work(NamedTuple):
    batch: int
    new: int  # how many tokens each sequence gains
    length: int  # with those

    def __str__(self):
        kind = "decode" if self.new == 1 else "prefill"
        return f"{kind}, {self.batch} x {self.length}"


PREFILLS = [Work(1, 128, 128), Work(1, 512, 512), Work(4, 512, 512), Work(1, 8192, 8192)]
DECODES = [Work(1, 1, 2048), Work(8, 1, 4096), Work(32, 1, 1024), Work(128, 1, 1024)]


class Weights(NamedTuple):
    attention_norm: torch.Tensor
    qkv: torch.Tensor
    out: torch.Tensor
    mlp_norm: torch.Tensor
    gate_up: torch.Tensor
    down: torch.Tensor


class Tokens(NamedTuple):
    x: torch.Tensor  # [batch, new, hidden]
    residual: torch.Tensor
    cos: torch.Tensor  # [batch, new, d]
    sin: torch.Tensor


class PagedCache(NamedTuple):
    k: torch.Tensor  # [pages, page_size, kv_heads, d]
    v: torch.Tensor
    block_table: torch.Tensor
    lengths: torch.Tensor
    slots: torch.Tensor  # of the new tokens


def load_kernels(load):
    variants = {"attention": {"CAUSAL": True}}
    return SimpleNamespace(**{name: load(name, **variants.get(name, {})) for name in RECIPES})


def kbuild_layer(kernels, sizes, weights, tokens, cache):
    rotated_heads = sizes.heads + sizes.kv_heads
    residual, normed = kernels.add_rmsnorm(tokens.x, tokens.residual, weights.attention_norm, EPS)
    qkv = kernels.gemm_bf16(normed, weights.qkv).unflatten(-1, (-1, sizes.d))
    rotated = kernels.rope(qkv[:, :, :rotated_heads], tokens.cos, tokens.sin)
    q, k = rotated.split([sizes.heads, sizes.kv_heads], dim=2)
    v = qkv[:, :, rotated_heads:]
    kernels.cache_append(k, v, cache.slots, cache.k, cache.v)
    if q.shape[1] == 1:
        mixed, _ = kernels.attention_decode(q[:, 0], *cache[:4])
    else:
        mixed = q.new_empty(q.shape)
        q, k, v, out = (each.transpose(1, 2) for each in (q, k, v, mixed))
        kernels.attention(q, k, v, out=out)
    attended = kernels.gemm_bf16(mixed.view(*normed.shape[:2], -1), weights.out)
    residual, normed = kernels.add_rmsnorm(attended, residual, weights.mlp_norm, EPS)
    gated = kernels.gemm_swiglu(normed, weights.gate_up)
    return kernels.gemm_bf16(gated, weights.down), residual


def torch_layer(sizes, weights, tokens, k_cache, v_cache):
    """The caches are [batch, kv_heads, length, d]."""
    rotated_heads = sizes.heads + sizes.kv_heads
    new = tokens.x.shape[1]
    residual = tokens.x + tokens.residual
    normed = F.rms_norm(residual, [sizes.hidden], weights.attention_norm, EPS)
    qkv = F.linear(normed, weights.qkv).unflatten(-1, (-1, sizes.d))
    first, second = qkv[:, :, :rotated_heads].chunk(2, dim=-1)
    rotated = qkv[:, :, :rotated_heads] * tokens.cos[:, :, None]
    rotated += torch.cat([-second, first], dim=-1) * tokens.sin[:, :, None]
    q, k = rotated.transpose(1, 2).split([sizes.heads, sizes.kv_heads], dim=1)
    # Inductor writes these in place, which it would not do for an assignment to a slice.
    positions = torch.arange(k_cache.shape[2] - new, k_cache.shape[2], device=q.device)
    k_cache[:, :, positions] = k
    v_cache[:, :, positions] = qkv[:, :, rotated_heads:].transpose(1, 2)
    mixed = F.scaled_dot_product_attention(q, k_cache, v_cache, is_causal=new > 1, enable_gqa=True)
    residual = residual + F.linear(mixed.transpose(1, 2).flatten(2), weights.out)
    normed = F.rms_norm(residual, [sizes.hidden], weights.mlp_norm, EPS)
    gate, up = F.linear(normed, weights.gate_up).chunk(2, dim=-1)
    return F.linear(F.silu(gate) * up, weights.down), residual


def normal(*size, scale=1.0):
    return torch.randn(size, dtype=torch.bfloat16) * scale


def make_weights(sizes):
    def linear(outputs, inputs):
        return normal(outputs, inputs, scale=inputs**-0.5)

    hidden, heads, kv_heads, d, intermediate = sizes
    return Weights(
        attention_norm=1 + normal(hidden, scale=0.1),
        qkv=2 * linear((heads + 2 * kv_heads) * d, hidden),  # so that a few keys stand out
        out=linear(hidden, heads * d),
        mlp_norm=1 + normal(hidden, scale=0.1),
        gate_up=linear(2 * intermediate, hidden),
        down=linear(hidden, intermediate),
    )


def interleaved(weights):
    """Return the weights in kbuild's layout, where eight rows of gate and of up take turns."""
    gate_up = weights.gate_up.unflatten(0, (2, -1, 8)).transpose(0, 1).flatten(0, 2)
    return weights._replace(gate_up=gate_up)


def make_inputs(sizes, work):
    """Return the new tokens, kbuild's cache, and the same keys and values with no pages."""
    positions = torch.arange(work.length - work.new, work.length)
    angles = positions[:, None] * 500_000.0 ** (-torch.arange(0, sizes.d, 2) / sizes.d)
    angles = angles.repeat(work.batch, 1, 2)
    states = [normal(work.batch, work.new, sizes.hidden) for _ in range(2)]
    tokens = Tokens(*states, angles.cos().bfloat16(), angles.sin().bfloat16())

    pages = work.batch * work.length // PAGE_SIZE
    paged = [normal(pages, PAGE_SIZE, sizes.kv_heads, sizes.d, scale=2) for _ in "kv"]
    table = torch.randperm(pages, dtype=torch.int32).view(work.batch, -1)
    slots = table[:, positions // PAGE_SIZE] * PAGE_SIZE + positions % PAGE_SIZE
    cache = PagedCache(*paged, table, table.new_full([work.batch], work.length), slots)
    return tokens, cache, [each[table].flatten(1, 2).transpose(1, 2).contiguous() for each in paged]


def errors_against_f32(results, sizes, weights, tokens, unpaged):
    """Return the largest error of a token in each result, against the layer in f32."""
    weights, tokens = (type(each)(*(part.float() for part in each)) for each in (weights, tokens))
    wanted = torch_layer(sizes, weights, tokens, *(each.float() for each in unpaged))
    return [max(map(worst_error, result, wanted)) for result in results]


def measure(kernels, sizes, weights, work):
    """Print one line of the table, and return torch's time over kbuild's."""
    with torch.device("cuda"):
        tokens, cache, unpaged = make_inputs(sizes, work)
    torch.compiler.reset()
    compiled = torch.compile(torch_layer, dynamic=False, fullgraph=True)
    own_weights = interleaved(weights)
    results = [None, None]

    def call_kbuild(_):
        results[0] = kbuild_layer(kernels, sizes, own_weights, tokens, cache)

    @sdpa_kernel(SDPBackend.CUDNN_ATTENTION)
    def call_torch(_):
        results[1] = compiled(sizes, weights, tokens, *unpaged)

    calls = [None] * 4  # The weights alone are several times the L2 cache.
    graphs = [capture(call, calls) for call in (call_kbuild, call_torch)]
    own_us, torch_us = time_in_turns(graphs, len(calls))
    own_error, torch_error = errors_against_f32(results, sizes, weights, tokens, unpaged)
    times = [f"{own_us:.1f}", f"{torch_us:.1f}", f"{torch_us / own_us:.3f}"]
    print_row([work, *times, f"{own_error:.2%}", f"{torch_error:.2%}"])
    if own_error > 1.5 * torch_error:
        sys.exit(f"{work}: kbuild's error is over 1.5 times torch's")
    return torch_us / own_us


def pack(folder):
    """Return the wheel. Its results are checked here, so this does not wait for `verify`."""
    settings = ["--set=T=bf16", "--set=EPILOGUE=none", "--set=CAUSAL=true", "--arch=sm_90a"]
    names = [f"--name={PACKAGE}", "--version=1.0", f"--out={folder}"]
    command = ["kbuild", "pack", *RECIPES, *settings, *names, "--allow-unverified"]
    subprocess.run([sys.executable, "-m", *command], check=True, stdout=subprocess.DEVNULL)
    return next(folder.glob("*.whl"))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--wheel", type=Path, help="Use this wheel, in place of packing one.")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        with zipfile.ZipFile(options.wheel or pack(Path(folder))) as wheel:
            wheel.extractall(folder)
        sys.path.insert(0, folder)
        kernels = load_kernels(importlib.import_module(PACKAGE).load)
        with torch.device("cuda"):
            weights = make_weights(Sizes())
        print(f"{torch.cuda.get_device_name()}; bf16; times in microseconds\n")
        print_header(["Work", "kbuild", "torch.compile", "ratio", "kbuild's error", "torch's"])
        ratios = [measure(kernels, Sizes(), weights, work) for work in (*PREFILLS, *DECODES)]
    mean = statistics.geometric_mean(ratios)
    print(f"\nthe geometric mean: {mean:.3f}x, target {MIN_MEAN}x, {verdict(mean >= MIN_MEAN)}")
    return mean < MIN_MEAN


if __name__ == "__main__":
    sys.exit(main())

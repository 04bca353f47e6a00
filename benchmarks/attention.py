"""Time attention beside cuDNN, and its window and soft cap beside compiled FlexAttention.

Needs a Hopper GPU and torch. Exits 1 if a target is missed, or if a result is wrong.

The shapes are newly drawn. Both sides are called from torch and captured in a CUDA graph, with one
call for each set of tensors. The sets together exceed four times the L2 cache.
"""

import argparse
import multiprocessing
import sys
from concurrent.futures import ProcessPoolExecutor
from typing import NamedTuple

import torch
from graphs import cold_sets, compare
from measuring import judge, print_header, print_row
from shapes import draw
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

import kbuild

CAP = 50.0
FLEX_SHAPES = 10
# These are the least geometric mean, and the least for one shape, of the peer's time over kbuild's.
TARGETS = {
    "attention": (1.0, 0.9),
    "attention_window": (1.2, 1.0),
    "attention_softcap": (1.2, 1.0),
}


class Shape(NamedTuple):
    batch: int
    heads: int
    kv_heads: int
    length: int
    d: int
    is_causal: int

    @property
    def window(self):
        return self.length // 4

    def __str__(self):
        return "{}, {}/{}, {}, {}".format(*self) + (", causal" if self.is_causal else "")


def make_tensors(shape):
    """Return q, k, v and a place for the result."""
    counts = (shape.heads, shape.kv_heads, shape.kv_heads, shape.heads)
    sizes = [(shape.batch, heads, shape.length, shape.d) for heads in counts]
    return [torch.randn(size, dtype=torch.bfloat16, device="cuda") for size in sizes]


def own_call(recipe, shape):
    kernel = kbuild.load(recipe, T="bf16", CAUSAL=bool(shape.is_causal))
    scalars = {"attention_window": [shape.window], "attention_softcap": [CAP]}.get(recipe, [])
    return lambda tensors: kernel(*tensors[:3], *scalars, out=tensors[3])


def cudnn_call(shape):
    @sdpa_kernel(SDPBackend.CUDNN_ATTENTION)
    def call(tensors):
        attend = torch.nn.functional.scaled_dot_product_attention
        return attend(*tensors[:3], is_causal=bool(shape.is_causal), enable_gqa=True)

    return call


def flex_call(recipe, shape):
    window = shape.window

    def is_causal(sequence, head, query, key):
        return key <= query

    def is_in_window(sequence, head, query, key):
        return (query - key < window) & (key <= query if shape.is_causal else key - query < window)

    def capped(score, sequence, head, query, key):
        return CAP * torch.tanh(score / CAP)

    options = {"enable_gqa": True}
    mask = is_in_window
    if recipe == "attention_softcap":
        options["score_mod"] = capped
        mask = is_causal if shape.is_causal else None
    if mask:
        options["block_mask"] = create_block_mask(mask, None, None, shape.length, shape.length)
    torch.compiler.reset()
    attend = torch.compile(flex_attention, dynamic=False, fullgraph=True)
    return lambda tensors: attend(*tensors[:3], **options)


def compile_flex(recipe, shape):
    """Leave the peer in Inductor's cache, for the process that times."""
    flex_call(recipe, shape)(make_tensors(shape))


def measure(recipe, shape):
    """Print one line of the table, and return the peer's time over kbuild's."""
    nbytes = 4 * shape.batch * (shape.heads + shape.kv_heads) * shape.length * shape.d
    sets = cold_sets(lambda: make_tensors(shape), nbytes)
    peer = cudnn_call(shape) if recipe == "attention" else flex_call(recipe, shape)
    label = f"{recipe} at {shape}"
    own_us, peer_us = compare(own_call(recipe, shape), peer, sets, sets[-1][3], label)
    print_row([shape, f"{own_us:.1f}", f"{peer_us:.1f}", f"{peer_us / own_us:.3f}"])
    del sets
    torch.cuda.empty_cache()
    return peer_us / own_us


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("seed", help="Take one that no figure has been tuned on.")
    parser.add_argument("recipes", nargs="*", default=list(TARGETS), help="Time only these.")
    parser.add_argument("--count", type=int, default=30, help="How many shapes to draw.")
    options = parser.parse_args()
    drawn = [Shape(*sizes) for sizes in draw("attention", options.seed, options.count)]
    shapes = {
        name: drawn if name == "attention" else drawn[:FLEX_SHAPES] for name in options.recipes
    }

    peers = [(name, shape) for name in shapes if name != "attention" for shape in shapes[name]]
    with ProcessPoolExecutor(FLEX_SHAPES, multiprocessing.get_context("spawn")) as pool:
        for job in [pool.submit(compile_flex, *peer) for peer in peers]:
            job.result()

    cudnn = torch.backends.cudnn.version()
    print(f"{torch.cuda.get_device_name()}; cuDNN {cudnn}; bf16; times in microseconds\n")
    verdicts = []
    for recipe in shapes:
        peer = "cuDNN" if recipe == "attention" else "FlexAttention"
        print_header(["Batch, heads, length, head size", f"`{recipe}`", peer, "ratio"])
        ratios = [measure(recipe, shape) for shape in shapes[recipe]]
        verdicts.append(judge(ratios, *TARGETS[recipe]))
    return not all(verdicts)


if __name__ == "__main__":
    sys.exit(main())

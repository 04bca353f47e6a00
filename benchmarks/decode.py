"""Time attention_decode on newly drawn shapes, beside cuDNN on the same keys with no pages.

Needs a Hopper GPU and torch. Exits 1 if a target is missed, or if a result is wrong.

Both sides are called from torch and captured in a CUDA graph, with one call for each set of
tensors. The sets together exceed four times the L2 cache, so every read is cold.
"""

import argparse
import math
import random
import sys
from typing import NamedTuple

import torch
from graphs import cold_sets, compare
from measuring import judge, print_header, print_row
from shapes import spread
from torch.nn.attention import SDPBackend, sdpa_kernel

import kbuild

# These are the least geometric mean, and the least for one shape, of cuDNN's time over kbuild's.
MIN_MEAN, MIN_LEAST = 1.0, 0.95
# Query heads, key heads and head size, of whole models and of their shards under tensor parallelism
HEADS = [
    (32, 8, 128), (64, 8, 128), (28, 4, 128), (40, 8, 128), (32, 32, 128), (64, 4, 128),
    (16, 2, 128), (8, 1, 128), (32, 1, 128), (32, 8, 64), (64, 8, 64), (14, 2, 64), (12, 12, 64),
]  # fmt: skip
PAGE_SIZES = [16, 16, 16, 32, 64, 256]
MOST_BYTES = 4 << 30
REPLAY_BYTES = 4 << 30  # A graph makes more passes over its sets until it reads about so much.
MOST_CALLS = 256


class Shape(NamedTuple):
    batch: int
    length: int
    heads: int
    kv_heads: int
    d: int
    page_size: int

    @property
    def bytes(self):
        return 4 * self.batch * self.length * self.kv_heads * self.d

    def __str__(self):
        return "{} x {}, {}/{} x {}, {}".format(*self)


class Tensors(NamedTuple):
    paged: tuple  # the recipe's inputs
    unpaged: tuple  # torch's query, key and value
    out: torch.Tensor


def draw(seed, count):
    rng = random.Random(f"attention_decode {seed}")
    shapes = []
    while len(shapes) < count:
        batch, length = spread(rng, 1, 128), spread(rng, 512, 32_768)
        shape = Shape(batch, length, *rng.choice(HEADS), rng.choice(PAGE_SIZES))
        if shape.bytes <= MOST_BYTES:
            shapes.append(shape)
    return shapes


def make_tensors(shape):
    """The pages are shuffled. Without pages, each head's keys lie together, as suits cuDNN."""
    batch, length, heads, kv_heads, d, page_size = shape
    pages = batch * math.ceil(length / page_size)
    q = torch.randn(batch, heads, d, dtype=torch.bfloat16, device="cuda")
    caches = [q.new_empty(pages, page_size, kv_heads, d).normal_() for _ in "kv"]
    table = torch.randperm(pages, dtype=torch.int32, device="cuda").view(batch, -1)
    lengths = table.new_full([batch], length)
    whole = [
        cache[table].flatten(1, 2)[:, :length].transpose(1, 2).contiguous() for cache in caches
    ]
    return Tensors((q, *caches, table, lengths), (q[:, :, None], *whole), torch.empty_like(q))


def make_sets(shape):
    """Return the tensors of each call in a graph."""
    sets = cold_sets(lambda: make_tensors(shape), shape.bytes)
    calls = min(REPLAY_BYTES // shape.bytes, MOST_CALLS)
    return sets * max(calls // len(sets), 1)


def call_cudnn(tensors):
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        out = torch.nn.functional.scaled_dot_product_attention(*tensors.unpaged, enable_gqa=True)
    return out[:, :, 0]


def call_kernel(kernel):
    return lambda tensors: kernel(*tensors.paged, out=tensors.out)[0]


def measure(kernel, shape):
    """Print one line of the table, and return cuDNN's time over kbuild's."""
    sets = make_sets(shape)
    own_us, cudnn_us = compare(call_kernel(kernel), call_cudnn, sets, sets[-1].out, shape)
    rate = shape.bytes / own_us / 1000
    print_row(
        [shape, f"{own_us:.1f}", f"{cudnn_us:.1f}", f"{rate:.0f}", f"{cudnn_us / own_us:.3f}"]
    )
    return cudnn_us / own_us


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("seed", help="Take one that no figure has been tuned on.")
    parser.add_argument("--count", type=int, default=30, help="How many shapes to draw.")
    options = parser.parse_args()
    kernel = kbuild.load("attention_decode", T="bf16")
    cudnn = torch.backends.cudnn.version()
    print(f"{torch.cuda.get_device_name()}; cuDNN {cudnn}; bf16; times in microseconds\n")
    print_header(["Batch x length, heads x size, page", "kbuild", "cuDNN", "GB/s", "ratio"])
    ratios = []
    for shape in draw(options.seed, options.count):
        ratios.append(measure(kernel, shape))
        torch.cuda.empty_cache()
    return not judge(ratios, MIN_MEAN, MIN_LEAST)


if __name__ == "__main__":
    sys.exit(main())

"""Helion kernels, as peers for benchmarks/fused.py. Each returns a recipe's outputs in order.

`python helion_peers.py NAME ROWS COLS` tunes one for a shape, and saves its configuration in the
folder that HELION_CONFIGS names.
"""

import functools
import os
import sys
from pathlib import Path

import helion
import helion.language as hl
import torch

TUNING_SECONDS = 50


def losses(logits, label):
    rows, vocab = logits.shape
    loss = torch.empty([rows], dtype=torch.float32, device=logits.device)
    flat = logits.view(-1)
    for r in hl.tile(rows):
        largest = hl.full([r], float("-inf"), dtype=torch.float32)
        total = hl.zeros([r], dtype=torch.float32)
        for c in hl.tile(vocab):
            values = logits[r, c].to(torch.float32)
            raised = torch.maximum(largest, values.amax(1))
            total = total * torch.exp(largest - raised) + torch.exp(values - raised[:, None]).sum(1)
            largest = raised
        chosen = hl.load(flat, [r.index * vocab + torch.clamp(label[r], min=0)]).to(torch.float32)
        loss[r] = torch.where(label[r] < 0, 0.0, largest + torch.log(total) - chosen)
    return loss


def norm_gradients(x, weight, grad_y, eps: float):
    rows = x.size(0)
    cols = hl.specialize(x.size(1))
    band = hl.register_block_size(rows)
    grad_x = torch.empty_like(x)
    partial = x.new_empty([(rows + band - 1) // band, cols], dtype=torch.float32)
    for own in hl.tile(rows, block_size=band):
        total = hl.zeros([cols], dtype=torch.float32)
        for r in hl.tile(own.begin, own.end):
            values, grad = x[r, :].to(torch.float32), grad_y[r, :].to(torch.float32)
            scale = torch.rsqrt((values * values).sum(1) / cols + eps)[:, None]
            normed, weighted = values * scale, grad * weight[None, :].to(torch.float32)
            total += (grad * normed).sum(0)
            along = (weighted * normed).sum(1)[:, None] / cols
            grad_x[r, :] = (scale * (weighted - normed * along)).to(x.dtype)
        partial[own.id, :] = total
    return grad_x, partial.sum(0).to(weight.dtype)


FUNCTIONS = {"cross_entropy": losses, "rmsnorm_backward": norm_gradients}
FIRST_BLOCK_SIZES = {
    "cross_entropy": [[1, 2048], [1, 4096], [1, 8192]],
    "rmsnorm_backward": [[32, 1], [64, 1], [64, 2], [128, 2]],
}


def config_path(name, rows, cols):
    return Path(os.environ["HELION_CONFIGS"], f"{name}-{rows}-{cols}.json")


@functools.cache
def tuned(name, rows, cols):
    config = helion.Config.load(config_path(name, rows, cols))
    return helion.kernel(FUNCTIONS[name], config=config)


def cross_entropy(logits, label):
    return tuned("cross_entropy", *logits.shape)(logits, label)


def rmsnorm_backward(x, weight, grad_y, eps):
    return tuned("rmsnorm_backward", *x.shape)(x, weight, grad_y, eps)


def tune(name, rows, cols):
    # By default, it would time each of its finalists for five more seconds.
    os.environ["HELION_AUTOTUNE_FINAL_REBENCHMARK_TARGET_MS"] = "200"
    x = torch.randn(rows, cols, dtype=torch.bfloat16, device="cuda")
    if name == "cross_entropy":
        arguments = x, torch.randint(cols, (rows,), device="cuda")
    else:
        arguments = x, torch.randn_like(x[0]), torch.randn_like(x), 1e-6
    kernel = helion.kernel(
        FUNCTIONS[name],
        autotune_budget_seconds=TUNING_SECONDS,
        autotune_compile_timeout=8,  # By default, one slow candidate would use up the budget.
        # The full search would spend all of it on its first hundred random candidates.
        autotune_effort="quick",
        autotune_seed_configs=[
            helion.Config(block_sizes=sizes, num_warps=warps, num_stages=stages)
            for sizes in FIRST_BLOCK_SIZES[name]
            for warps, stages in ((4, 1), (8, 3), (16, 3))
        ],
    )
    kernel.autotune(arguments).save(config_path(name, rows, cols))


if __name__ == "__main__":
    tune(sys.argv[1], *map(int, sys.argv[2:]))

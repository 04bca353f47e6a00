"""Time the shipped fused row operations, untuned, against torch.compile and Liger.

Needs a Hopper GPU, pycuda, torch and liger-kernel. Exits 1 if a target is missed, and 3 if a peer
did not run. Arguments choose the rows whose labels contain any of them.
"""

import statistics
import sys
from typing import NamedTuple

from measuring import (
    make_builder,
    measure_case,
    open_worker,
    print_ceilings,
    print_header,
    print_row,
    verdict,
)

from kbuild.measure.bench.peers import TorchPeer
from kbuild.measure.bench.run import Bench, BenchOptions
from kbuild.recipe.model import Word


class Row(NamedTuple):
    recipe: str
    case: str
    min_ceiling_share: float = 0


ROWS = [
    Row("add_rmsnorm", "rows=16384 cols=4096"),
    Row("add_rmsnorm", "rows=64 cols=4096"),
    Row("add_rmsnorm_fp8", "rows=16384 d=4096"),
    Row("add_rmsnorm_fp8", "rows=4096 d=16384"),
    Row("layernorm", "rows=16384 cols=4096"),
    Row("rmsnorm_backward", "rows=16384 cols=4096", 0.85),
    Row("rmsnorm_backward", "rows=65536 cols=768", 0.85),
    Row("cross_entropy", "rows=4096 vocab=128256", 0.85),
    Row("cross_entropy", "rows=8192 vocab=50257", 0.85),
    Row("cross_entropy_grad", "rows=4096 vocab=128256", 0.85),
    Row("cross_entropy_grad", "rows=8192 vocab=50257", 0.85),
    Row("swiglu", "rows=8192 cols=14336 gate.stride(0)=28672 up.stride(0)=28672"),
    Row("rope", "tokens=16384 heads=40 d=128 x.stride(0)=6144"),
]
MIN_MEAN, MIN_LEAST = 1.25, 0.98  # of the best peer's time over kbuild's
PEERS = ("torch compiled", "Liger")

# A derived backward has no peers of its own. torch.compile drops the forward's unused result.
TORCH_BACKWARD = "torch.func.vjp(lambda x, w: F.rms_norm(x, (cols,), w, eps), x, weight)[1](grad_y)"
LIGER = {
    "add_rmsnorm": "add_rmsnorm(x, residual, weight, eps)",
    "layernorm": "layernorm(x, weight, bias, eps)",
    "rmsnorm_backward": "rmsnorm_backward(x, weight, grad_y, saved)",
    "cross_entropy": "cross_entropy(logits, label, False)",
    "cross_entropy_grad": "cross_entropy(logits, label, True)",
}


def peers_of(plan):
    recipe = plan.config.recipe

    def liger(call):
        return Word(f"__import__('liger_peers').{call}", recipe.where)

    is_backward = recipe.name == "rmsnorm_backward"
    code = Word(TORCH_BACKWARD, recipe.where) if is_backward else recipe.peers[0].code
    peers = [TorchPeer("torch compiled", code, compiled=True)]
    if recipe.name in LIGER:
        setup = [("saved", liger("saved_by_rmsnorm(x, weight, eps)"))] if is_backward else []
        peers.append(TorchPeer("Liger", liger(LIGER[recipe.name]), compiled=False, setup=setup))
    return peers


def measure_row(bench, row):
    """Print one line of the table. Return the speed-up, and whether it is near enough its floor."""
    outcome = measure_case(bench, row.recipe, ["T=bf16", *row.case.split()])
    own = outcome.measurement.timing
    peers = {peer.name: peer.timing.median_us for peer in outcome.measurement.peers}
    speedup = min(peers.values()) / own.median_us
    share = outcome.floor.us / own.median_us
    is_near = share >= row.min_ceiling_share
    cells = [f"`{row.recipe}` {row.case}", f"{own.median_us:.1f}", f"{own.spread:.1%}"]
    cells += [f"{peers[peer]:.1f}" if peer in peers else "" for peer in PEERS]
    target = f"{row.min_ceiling_share:.0%} {verdict(is_near)}" if row.min_ceiling_share else ""
    print_row([*cells, f"{speedup:.3f}", f"{share:.0%}", target])
    return speedup, is_near


def main(words):
    rows = [row for row in ROWS if any(w in f"{row.recipe} {row.case}" for w in words or [""])]
    with open_worker("cuda") as worker:
        bench = Bench(make_builder(), worker, BenchOptions(peers=False, extra_peers=peers_of))
        print(f"{worker.info().name}; bf16; times in microseconds\n")
        print_header(["Work", "kbuild", "spread", *PEERS, "speed-up", "of ceiling", "target"])
        speedups, are_near = zip(*(measure_row(bench, row) for row in rows), strict=True)
        print_ceilings(bench)
    mean, least = statistics.geometric_mean(speedups), min(speedups)
    print(f"the geometric mean: {mean:.3f}x, target {MIN_MEAN}x, {verdict(mean >= MIN_MEAN)}")
    print(f"the slowest row: {least:.3f}x, target {MIN_LEAST}x, {verdict(least >= MIN_LEAST)}")
    return mean < MIN_MEAN or least < MIN_LEAST or not all(are_near)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))

"""Time the shipped fused row operations, untuned, against torch.compile, Liger and Helion.

Needs a Hopper GPU, pycuda, torch, liger-kernel and helion. Exits 1 if a target is missed, and 3 if
a peer did not run. Arguments choose the rows whose labels contain any of them.
"""

import functools
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

from measuring import (
    judge,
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
    has_helion: bool = False  # Helion takes a minute to tune for each shape.


ROWS = [
    Row("add_rmsnorm", "rows=16384 cols=4096"),
    Row("add_rmsnorm", "rows=64 cols=4096"),
    Row("add_rmsnorm_fp8", "rows=16384 d=4096"),
    Row("add_rmsnorm_fp8", "rows=4096 d=16384"),
    Row("layernorm", "rows=16384 cols=4096"),
    Row("rmsnorm_backward", "rows=16384 cols=4096", 0.85, has_helion=True),
    Row("rmsnorm_backward", "rows=65536 cols=768", 0.85),
    Row("cross_entropy", "rows=4096 vocab=128256", 0.85, has_helion=True),
    Row("cross_entropy", "rows=8192 vocab=50257", 0.85, has_helion=True),
    Row("cross_entropy_grad", "rows=4096 vocab=128256", 0.85),
    Row("cross_entropy_grad", "rows=8192 vocab=50257", 0.85),
    Row("swiglu", "rows=8192 cols=14336 gate.stride(0)=28672 up.stride(0)=28672"),
    Row("rope", "tokens=16384 heads=40 d=128 x.stride(0)=6144"),
]
PEERS = ("torch compiled", "Liger", "Helion")
# These are the least geometric mean, and the least for one row, of a peer's time over kbuild's.
TARGETS = {("torch compiled", "Liger"): (1.25, 0.98), ("Helion",): (1.05, 1.0)}

# A derived backward has no peers of its own. torch.compile drops the forward's unused result.
TORCH_BACKWARD = "torch.func.vjp(lambda x, w: F.rms_norm(x, (cols,), w, eps), x, weight)[1](grad_y)"
LIGER = {
    "add_rmsnorm": "add_rmsnorm(x, residual, weight, eps)",
    "layernorm": "layernorm(x, weight, bias, eps)",
    "rmsnorm_backward": "rmsnorm_backward(x, weight, grad_y, saved)",
    "cross_entropy": "cross_entropy(logits, label, False)",
    "cross_entropy_grad": "cross_entropy(logits, label, True)",
}
HELION = {
    "rmsnorm_backward": "rmsnorm_backward(x, weight, grad_y, eps)",
    "cross_entropy": "cross_entropy(logits, label)",
}


def peers_of(row, plan):
    recipe = plan.config.recipe

    def liger(call):
        return Word(f"__import__('liger_peers').{call}", recipe.where)

    is_backward = recipe.name == "rmsnorm_backward"
    code = Word(TORCH_BACKWARD, recipe.where) if is_backward else recipe.peers[0].code
    peers = [TorchPeer("torch compiled", code, compiled=True)]
    if recipe.name in LIGER:
        setup = [("saved", liger("saved_by_rmsnorm(x, weight, eps)"))] if is_backward else []
        peers.append(TorchPeer("Liger", liger(LIGER[recipe.name]), compiled=False, setup=setup))
    if row.has_helion:
        code = Word(f"__import__('helion_peers').{HELION[recipe.name]}", recipe.where)
        peers.append(TorchPeer("Helion", code, compiled=False))
    return peers


def tune_helion(row):
    sizes = [setting.partition("=")[2] for setting in row.case.split()]
    script = Path(__file__).with_name("helion_peers.py")
    if subprocess.run([sys.executable, script, row.recipe, *sizes], check=False).returncode:
        sys.exit(3)


def measure_row(bench, row):
    """Print one line of the table. Return each peer's ratio, and whether it is near its floor."""
    outcome = measure_case(bench, row.recipe, ["T=bf16", *row.case.split()])
    own = outcome.measurement.timing
    peers = {peer.name: peer.timing.median_us for peer in outcome.measurement.peers}
    share = outcome.floor.us / own.median_us
    is_near = share >= row.min_ceiling_share
    cells = [f"`{row.recipe}` {row.case}", f"{own.median_us:.1f}", f"{own.spread:.1%}"]
    cells += [f"{peers[peer]:.1f}" if peer in peers else "" for peer in PEERS]
    target = f"{row.min_ceiling_share:.0%} {verdict(is_near)}" if row.min_ceiling_share else ""
    print_row([*cells, f"{share:.0%}", target])
    return {peer: us / own.median_us for peer, us in peers.items()}, is_near


def judge_against(peers, ratios):
    """Print how kbuild does against the best of `peers`, and return whether that is good enough."""
    timed = [[row[peer] for peer in peers if peer in row] for row in ratios]
    speedups = [min(row) for row in timed if row]
    if not speedups:
        return True  # None of the chosen rows has these peers.
    print(f"\nAgainst {' and '.join(peers)}, on {len(speedups)} row(s):", end="")
    return judge(speedups, *TARGETS[peers])


def main(words):
    rows = [row for row in ROWS if any(w in f"{row.recipe} {row.case}" for w in words or [""])]
    with tempfile.TemporaryDirectory() as folder:
        os.environ["HELION_CONFIGS"] = folder
        for row in rows:
            if row.has_helion:
                tune_helion(row)
        with open_worker("cuda") as worker:
            print(f"{worker.info().name}; bf16; times in microseconds\n")
            print_header(["Work", "kbuild", "spread", *PEERS, "of ceiling", "target"])
            measured = []
            for row in rows:
                options = BenchOptions(peers=False, extra_peers=functools.partial(peers_of, row))
                bench = Bench(make_builder(), worker, options)
                measured.append(measure_row(bench, row))
            print_ceilings(bench)
    ratios, are_near = zip(*measured, strict=True)
    verdicts = [judge_against(peers, ratios) for peers in TARGETS]
    return not (all(verdicts) and all(are_near))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))

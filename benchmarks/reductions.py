"""Time the shipped reductions against the best of torch eager, torch.compile and CUB.

Needs a GPU, pycuda, torch and nvcc. Exits 1 if a target is missed, and 3 if a peer did not run.
With --lock, the lock's choices are timed in place of the defaults.
"""

import statistics
import sys
import tempfile

import cub_peer
from measuring import (
    make_builder,
    measure_case,
    open_worker,
    print_ceilings,
    print_header,
    print_row,
    verdict,
)

from kbuild.measure.bench.run import Bench, BenchOptions

CASES = [  # a recipe, its rows and its columns
    ("row_max", 16, 2**20),
    ("row_max", 1, 2**26),
    ("row_max", 4096, 4096),
    ("row_max", 2**19, 32),
    ("row_max", 50, 1_000_003),
    ("col_max", 2**20, 16),
    ("row_sum", 16, 2**20),
    ("row_sum", 1, 2**28),
    ("col_sum", 4096, 4096),
]
PEERS = ("torch eager", "torch compiled", "CUB")


def measure_row(bench, name, rows, cols):
    """Print one line of the table, and return the speed-up over the best peer."""
    settings = ["T=f32", f"rows={rows}", f"cols={cols}"]
    outcome = measure_case(bench, name, settings, use_lock="--lock" in sys.argv)
    own = outcome.measurement.timing
    peers = {peer.name: peer.timing.median_us for peer in outcome.measurement.peers}
    speedup = min(peers.values()) / own.median_us
    scratch = sum(buffer.nbytes for buffer in outcome.trial.program.plan.scratch)
    cells = [f"`{name}` {rows} x {cols}", f"{own.median_us:.1f}", f"{own.spread:.1%}"]
    cells += [f"{peers[peer]:.1f}" if peer in peers else "" for peer in PEERS]
    cells += [f"{speedup:.3f}", f"{outcome.floor.us / own.median_us:.0%}", str(scratch)]
    print_row(cells)
    return speedup


def main():
    builder = make_builder()
    with tempfile.TemporaryDirectory() as folder, open_worker("cuda") as worker:
        card = worker.info().target
        library = cub_peer.build(folder, card.arch)

        def cub(plan):
            name = plan.config.recipe.name
            return [cub_peer.CubPeer(library, name)] if name in cub_peer.FUNCTIONS else []

        bench = Bench(builder, worker, BenchOptions(extra_peers=cub))
        print(f"{card.name}; f32; times in microseconds\n")
        print_header(["Work", "kbuild", "spread", *PEERS, "speed-up", "of ceiling", "scratch B"])
        speedups = [measure_row(bench, *case) for case in CASES]
        print_ceilings(bench)
    targets = [
        ("max with index on 16 x 2^20", speedups[0], 1.3),
        ("the slowest row", min(speedups), 0.98),
        ("the geometric mean", statistics.geometric_mean(speedups), 1.25),
    ]
    for what, value, target in targets:
        print(f"{what}: {value:.3f}x, target {target}x, {verdict(value >= target)}")
    return any(value < target for _, value, target in targets)


if __name__ == "__main__":
    sys.exit(main())

"""Time the shipped GEMMs, softmax, RMSNorm and transpose against torch, eager and compiled.

Needs a Hopper GPU, pycuda and torch. Exits 1 if a target is missed, and 3 if a peer did not run.
Arguments choose the rows whose labels contain any of them, and --no-lock times the default params.
"""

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


class Row(NamedTuple):
    recipe: str
    case: str
    min_speedup: float = 0  # over the best peer
    min_ceiling_share: float = 0


PEERS = ("torch eager", "torch compiled")
PLAIN = "EPILOGUE=none"
BLAS = "alpha=1 beta=0"
TARGETS = [
    Row("gemm_bf16", f"m=4096 n=4096 k=4096 {PLAIN}", min_speedup=1.0),
    Row("gemm_bf16", f"m=8192 n=8192 k=8192 {PLAIN}", min_speedup=1.0),
    Row("gemm_bf16", f"m=128 n=4096 k=16384 {PLAIN}", min_speedup=1.0),
    Row("sgemm", f"m=1024 n=1024 k=1024 {BLAS}", min_speedup=1.0),
    Row("sgemm", f"m=4096 n=4096 k=4096 {BLAS}", min_speedup=0.95),
    Row("softmax", "T=bf16 rows=8192 cols=4096", min_speedup=1.5),
    Row("softmax", "T=f32 rows=64 cols=131072", min_speedup=1.5),
    Row("rmsnorm", "T=bf16 rows=8192 cols=4096", min_speedup=1.0, min_ceiling_share=0.9),
    Row("transpose", "T=f32 rows=8192 cols=8192", min_speedup=1.0, min_ceiling_share=0.9),
]
# These shapes played no part in choosing the recipes' defaults.
UNTUNED = [
    Row("gemm_bf16", "m=4096 n=2048 k=4096 EPILOGUE=bias_gelu"),
    Row("gemm_bf16", f"m=1536 n=5120 k=2560 {PLAIN}"),
    Row("gemm_bf16", f"m=768 n=768 k=768 {PLAIN}"),
    Row("gemm_bf16", f"m=48 n=6144 k=3072 {PLAIN}"),
    Row("gemm_bf16", f"m=2049 n=3001 k=1003 {PLAIN}"),
    Row("sgemm", "m=1536 n=2560 k=768 alpha=0.5 beta=3"),
    Row("sgemm", f"m=1001 n=2003 k=505 {BLAS}"),
    Row("softmax", "T=f16 rows=2048 cols=32003"),
    Row("softmax", "T=f32 rows=4 cols=2000000"),
    Row("rmsnorm", "T=f32 rows=4000 cols=5121"),
    Row("transpose", "T=f16 rows=6001 cols=3003"),
]


def torch_peers(plan):
    (peer,) = plan.config.recipe.peers
    peers = [TorchPeer("torch eager", peer.code, compiled=False)]
    # torch.compile hands a GEMM to the same cuBLAS call as eager does, so it is not timed too.
    if not plan.flops:
        peers.append(TorchPeer("torch compiled", peer.code, compiled=True))
    return peers


def measure_row(bench, row, use_lock):
    """Print one line of the table, and return whether its targets are met."""
    outcome = measure_case(bench, row.recipe, row.case.split(), use_lock)
    own = outcome.measurement.timing
    peers = {peer.name: peer.timing.median_us for peer in outcome.measurement.peers}
    speedup = min(peers.values()) / own.median_us
    ceiling_share = outcome.floor.us / own.median_us
    is_met = speedup >= row.min_speedup and ceiling_share >= row.min_ceiling_share
    target = ""
    if row.min_speedup:
        share_target = f", {row.min_ceiling_share:.0%}" if row.min_ceiling_share else ""
        target = f"{row.min_speedup}{share_target} {verdict(is_met)}"
    cells = [f"`{row.recipe}` {row.case}", f"{own.median_us:.1f}", f"{own.spread:.1%}"]
    cells += [f"{peers[peer]:.1f}" if peer in peers else "" for peer in PEERS]
    print_row([*cells, f"{speedup:.3f}", f"{ceiling_share:.0%}", target])
    return is_met


def main(arguments):
    words = [word for word in arguments if word != "--no-lock"]
    rows = TARGETS + UNTUNED
    if words:
        rows = [row for row in rows if any(word in f"{row.recipe} {row.case}" for word in words)]
    with open_worker("cuda") as worker:
        bench = Bench(make_builder(), worker, BenchOptions(peers=False, extra_peers=torch_peers))
        print(f"{worker.info().name}; times in microseconds\n")
        print_header(["Work", "kbuild", "spread", *PEERS, "speed-up", "of ceiling", "target"])
        verdicts = [measure_row(bench, row, "--no-lock" not in arguments) for row in rows]
        print_ceilings(bench)
    return not all(verdicts)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))

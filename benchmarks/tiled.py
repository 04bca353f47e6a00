"""The shipped GEMMs, softmax, RMSNorm and transpose against the best of torch eager and compiled.

Needs a Hopper GPU, pycuda and torch. Exits 1 if a target is missed, and 3 if a peer did not run.
Arguments choose the rows whose labels contain any of them, and --lock uses the lock.
"""

import sys
from contextlib import closing

from measuring import make_builder, measure_case

from kbuild.device.worker import DeviceWorker
from kbuild.measure.bench.peers import TorchPeer
from kbuild.measure.bench.run import Bench, BenchOptions

PLAIN, BLAS = "EPILOGUE=none", "alpha=1 beta=0"
# A recipe, its case, and the least speed-up and share of the ceiling.
TARGETS = [
    ("gemm_bf16", f"m=4096 n=4096 k=4096 {PLAIN}", 1.0, 0),
    ("gemm_bf16", f"m=8192 n=8192 k=8192 {PLAIN}", 1.0, 0),
    ("gemm_bf16", f"m=128 n=4096 k=16384 {PLAIN}", 1.0, 0),
    ("sgemm", f"m=1024 n=1024 k=1024 {BLAS}", 1.0, 0),
    ("sgemm", f"m=4096 n=4096 k=4096 {BLAS}", 0.95, 0),
    ("softmax", "T=bf16 rows=8192 cols=4096", 1.5, 0),
    ("softmax", "T=f32 rows=64 cols=131072", 1.5, 0),
    ("rmsnorm", "T=bf16 rows=8192 cols=4096", 1.0, 0.9),
    ("transpose", "T=f32 rows=8192 cols=8192", 1.0, 0.9),
]
# No default was chosen by its time on these.
UNTUNED = [
    ("gemm_bf16", "m=4096 n=2048 k=4096 EPILOGUE=bias_gelu"),
    ("gemm_bf16", f"m=1536 n=5120 k=2560 {PLAIN}"),
    ("gemm_bf16", f"m=768 n=768 k=768 {PLAIN}"),
    ("gemm_bf16", f"m=48 n=6144 k=3072 {PLAIN}"),
    ("gemm_bf16", f"m=2049 n=3001 k=1003 {PLAIN}"),
    ("sgemm", "m=1536 n=2560 k=768 alpha=0.5 beta=3"),
    ("sgemm", f"m=1001 n=2003 k=505 {BLAS}"),
    ("softmax", "T=f16 rows=2048 cols=32003"),
    ("softmax", "T=f32 rows=4 cols=2000000"),
    ("rmsnorm", "T=f32 rows=4000 cols=5121"),
    ("transpose", "T=f16 rows=6001 cols=3003"),
]


def rivals(plan):
    """torch.compile hands a GEMM to the same cuBLAS call as eager does, so it is not timed too."""
    (peer,) = plan.config.recipe.peers
    modes = {"torch eager": False} | ({} if plan.flops else {"torch compiled": True})
    return [TorchPeer(name, peer.code, is_compiled) for name, is_compiled in modes.items()]


def measure_row(bench, name, case, least_speedup=0, least_share=0):
    """Prints one line of the table, and returns whether its targets are met."""
    outcome = measure_case(bench, name, case.split())
    own = outcome.measurement.timing
    peers = [peer.timing.median_us for peer in outcome.measurement.peers]
    speedup, share = min(peers) / own.median_us, outcome.floor.us / own.median_us
    is_met = speedup >= least_speedup and share >= least_share
    target = f"{least_speedup}" + f", {least_share:.0%}" * bool(least_share)
    cells = [f"`{name}` {case}", f"{own.median_us:.1f}", f"{own.spread:.1%}"]
    cells += [*(f"{us:.1f}" for us in peers), *[""] * (2 - len(peers))]
    cells += [f"{speedup:.3f}", f"{share:.0%}"]
    cells += [f"{target} {'met' if is_met else 'MISSED'}" if least_speedup else ""]
    print(f"| {' | '.join(cells)} |", flush=True)
    return is_met


def main(words):
    builder = make_builder()
    rows = [r for r in TARGETS + UNTUNED if not words or any(w in f"{r[0]} {r[1]}" for w in words)]
    with closing(DeviceWorker("cuda")) as remote:
        bench = Bench(builder, remote, BenchOptions(peers=False, extra_peers=rivals))
        print(f"{remote.info().name}; times in microseconds\n")
        print(
            "| Work | kbuild | spread | torch eager | compiled | speed-up | of ceiling | target |"
        )
        print("|---|" + "--:|" * 7)
        verdicts = [measure_row(bench, *row) for row in rows]
    print({name: round(rate / 1e3) for name, rate in bench.ceilings.rates.items()}, "GB/s, GFLOP/s")
    return not all(verdicts)


if __name__ == "__main__":
    sys.exit(main([word for word in sys.argv[1:] if word != "--lock"]))

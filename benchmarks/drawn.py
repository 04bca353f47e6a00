"""Time the shipped recipes and five other formulas beside their peers, on newly drawn shapes.

Needs a Hopper GPU, pycuda and torch. Exits 1 if a target is missed, or if a peer did not run.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

from measuring import print_header, print_row, verdict
from shapes import draw


class Row(NamedTuple):
    recipe: str
    settings: str
    family: str
    min_mean: float  # of the fastest peer's time over kbuild's
    min_least: float

    @property
    def label(self):
        return f"`{Path(self.recipe).stem}` {self.settings}".strip() + f", {self.family}"


REDUCTIONS = ("row_sum", "row_max", "col_sum", "col_max")
FORMULAS = sorted(Path(__file__).with_name("formulas").glob("*.toml"))
TARGETS = [
    Row("gemm_bf16", "EPILOGUE=none", "layer", 1.0, 0.85),
    Row("gemm_bf16", "EPILOGUE=none", "matrix", 1.0, 0.8),
    Row("sgemm", "alpha=1 beta=0", "matrix", 1.0, 0.8),
    Row("gemm_fp8", "SCALING=row", "layer", 1.0, 0.85),
    Row("gemm_fp8", "SCALING=block", "layer", 1.0, 0.85),
    Row("gemm_int4", "T=bf16", "decode", 1.5, 1.0),
    Row("gemm_swiglu", "T=bf16 bias.given=false", "layer", 1.0, 0.85),
    Row("transpose", "T=f32", "rows", 1.05, 0.9),
    *(Row(name, "T=f32", "rows", 1.15, 0.9) for name in REDUCTIONS),
    Row("softmax", "T=bf16", "rows", 1.15, 0.9),
    Row("rmsnorm", "T=bf16", "rows", 1.05, 0.9),
    *(Row(str(path), "", "rows", 1.0, 0.8) for path in FORMULAS),
]


def bench_arguments(row, seed, count, folder):
    """Write the row's shapes to a file, and return the arguments of kbuild that time them."""
    names = ("rows", "cols") if row.family == "rows" else ("m", "n", "k")
    lines = [" ".join(map(str, line)) for line in (names, *draw(row.family, seed, count))]
    file = folder / f"{row.family}.txt"
    file.write_text("\n".join(lines))
    settings = [f"--set={setting}" for setting in row.settings.split()]
    return ["bench", row.recipe, f"--shapes={file}", *settings, "--json"]


def print_sweep(row, results):
    """Print one line of the table, and return whether its targets are met."""
    (sweep,) = results.get("sweeps") or [None]
    if not sweep or not sweep["worst"] or sweep["figure"] != "speedup":
        print_row([row.label, "", "", "", "nothing was timed beside a peer", verdict(False)])
        return False
    mean, least = sweep["geometric_mean"], sweep["least"]
    compared = min(peer["measured"] for peer in sweep["peers"])
    is_met = mean >= row.min_mean and least >= row.min_least and compared == sweep["shapes"]
    shapes = f"{compared} of {sweep['shapes']}"
    worst = " ".join(f"{name}={size}" for name, size in sweep["worst"][0]["case"].items())
    target = f"{row.min_mean}, {row.min_least} {verdict(is_met)}"
    print_row([row.label, shapes, f"{mean:.3f}", f"{least:.3f}", worst, target])
    return is_met


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("seed", help="Take one that no figure has been tuned on.")
    parser.add_argument("words", nargs="*", help="Time only the rows that have one of these.")
    parser.add_argument("--count", type=int, default=40, help="How many shapes each row has.")
    options = parser.parse_args()
    rows = [row for row in TARGETS if any(word in row.label for word in options.words or [""])]
    print_header(["Work", "shapes", "geometric mean", "least", "its shape", "target"])
    verdicts = []
    with tempfile.TemporaryDirectory() as folder:
        for row in rows:
            arguments = bench_arguments(row, options.seed, options.count, Path(folder))
            command = [sys.executable, "-m", "kbuild", *arguments, "--device=cuda"]
            done = subprocess.run(command, stdout=subprocess.PIPE, check=False)
            verdicts.append(print_sweep(row, json.loads(done.stdout)))
    return not all(verdicts)


if __name__ == "__main__":
    sys.exit(main())

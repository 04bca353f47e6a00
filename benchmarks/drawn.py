"""Time the shipped recipes and other formulas beside their peers, on newly drawn shapes.

Needs a Hopper GPU, pycuda and torch. Exits 1 if a target is missed, or if a peer did not run.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

from measuring import print_header, print_row, verdict
from plot import replace_line
from shapes import draw

from kbuild.recipe.cases import describe


class Row(NamedTuple):
    recipe: str
    settings: str
    family: str
    min_mean: float  # of the fastest peer's time over kbuild's
    min_least: float
    line: str | None  # of the README's plot

    @property
    def name(self):
        return Path(self.recipe).stem

    @property
    def label(self):
        return f"`{self.name}` {self.settings}".strip() + f", {self.family}"


class Timed(NamedTuple):
    """What `kbuild bench --json` says about one row."""

    sweep: dict | None
    results: list[dict]

    @property
    def has_ratios(self):
        return bool(self.sweep and self.sweep["worst"] and self.sweep["figure"] == "speedup")

    @property
    def compared(self):
        """The number of shapes at which the peer that ran least often has a time."""
        return min(peer["measured"] for peer in self.sweep["peers"])

    @property
    def is_complete(self):
        return self.has_ratios and self.compared == self.sweep["shapes"]


REDUCTIONS = ("row_sum", "row_max", "col_sum", "col_max")
FORMULAS = sorted(Path(__file__).with_name("formulas").glob("*.toml"))
TARGETS = [
    Row("gemm_bf16", "EPILOGUE=none", "layer", 1.0, 0.85, "gemm_bf16, layers"),
    Row("gemm_bf16", "EPILOGUE=none", "matrix", 1.0, 0.8, "gemm_bf16, matrices"),
    Row("sgemm", "alpha=1 beta=0", "matrix", 1.0, 0.8, "sgemm"),
    Row("gemm_fp8", "SCALING=row", "layer", 1.0, 0.85, "gemm_fp8"),
    Row("gemm_fp8", "SCALING=block", "layer", 1.0, 0.85, "gemm_fp8"),
    Row("gemm_int4", "T=bf16", "decode", 1.5, 1.0, "gemm_int4"),
    Row("gemm_swiglu", "T=bf16 bias.given=false", "layer", 1.0, 0.85, None),
    Row("transpose", "T=f32", "rows", 1.05, 0.9, "transpose"),
    *(Row(name, "T=f32", "rows", 1.15, 0.9, "reductions") for name in REDUCTIONS),
    Row("softmax", "T=bf16", "rows", 1.15, 0.9, "softmax"),
    Row("rmsnorm", "T=bf16", "rows", 1.05, 0.9, "rmsnorm"),
    *(Row(str(path), "", "rows", 1.0, 0.8, "other formulas") for path in FORMULAS),
]


def bench_on_gpu(*arguments):
    command = [sys.executable, "-m", "kbuild", "bench", *arguments, "--device=cuda", "--json"]
    return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=False).stdout)


def time_rows(rows, seed, count):
    """Yield each row with its results.

    Rows with the same shapes and settings share one command, whose processes then import torch
    only once.
    """
    groups = defaultdict(list)
    for row in rows:
        groups[row.family, row.settings].append(row)
    for (family, settings), group in groups.items():
        names = ("rows", "cols") if family == "rows" else ("m", "n", "k")
        lines = [" ".join(map(str, line)) for line in (names, *draw(family, seed, count))]
        options = [f"--set={setting}" for setting in settings.split()]
        with tempfile.TemporaryDirectory() as folder:
            file = Path(folder, f"{family}.txt")
            file.write_text("\n".join(lines))
            output = bench_on_gpu(*(row.recipe for row in group), f"--shapes={file}", *options)
        sweeps = {sweep["recipe"]: sweep for sweep in output.get("sweeps", [])}
        for row in group:
            results = [result for result in output["results"] if result["recipe"] == row.name]
            yield row, Timed(sweeps.get(row.name), results)


def describe_shape(case):
    return describe({name: size for name, size in case.items() if type(size) is int})


def print_sweep(row, timed):
    """Print one line of the table, and return whether its targets are met."""
    if not timed.has_ratios:
        print_row([row.label, "", "", "", "nothing was timed beside a peer", verdict(False)])
        return False
    sweep = timed.sweep
    mean, least = sweep["geometric_mean"], sweep["least"]
    is_met = mean >= row.min_mean and least >= row.min_least and timed.is_complete
    shapes = f"{timed.compared} of {sweep['shapes']}"
    worst = describe_shape(sweep["worst"][0]["case"])
    target = f"{row.min_mean}, {row.min_least} {verdict(is_met)}"
    print_row([row.label, shapes, f"{mean:.3f}", f"{least:.3f}", worst, target])
    return is_met


def record(timed_rows):
    """Replace the lines of the plot for which every row was timed beside all of its peers."""
    for line in dict.fromkeys(row.line for row in timed_rows if row.line):
        rows = [row for row in TARGETS if row.line == line]
        if not all(row in timed_rows and timed_rows[row].is_complete for row in rows):
            print(f"`{line}` is not recorded, since some of its times are missing", file=sys.stderr)
            continue
        ratios = []
        for row in rows:
            for result in timed_rows[row].results:
                shape = f"{row.name} {describe_shape(result['case'])}"
                ratios.append((shape, min(peer["speedup"] for peer in result["peers"])))
        replace_line(line, ratios)


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("seed", help="Take one that no figure has been tuned on.")
    parser.add_argument("words", nargs="*", help="Time only the rows that have one of these.")
    parser.add_argument("--count", type=int, default=40, help="How many shapes each row has.")
    parser.add_argument("--record", action="store_true", help="Keep the ratios for plot.py.")
    options = parser.parse_args(arguments)
    rows = [row for row in TARGETS if any(word in row.label for word in options.words or [""])]
    if not rows:
        parser.error(f"no row has any of the words {', '.join(options.words)}")
    print_header(["Work", "shapes", "geometric mean", "least", "its shape", "target"])
    verdicts = []
    timed_rows = {}
    for row, timed in time_rows(rows, options.seed, options.count):
        verdicts.append(print_sweep(row, timed))
        timed_rows[row] = timed
    if options.record:
        record(timed_rows)
    return not all(verdicts)


if __name__ == "__main__":
    sys.exit(main())
